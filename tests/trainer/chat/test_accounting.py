"""Nothing in a row is lost without a word: reasoning, calls, masks, media or the template's arguments."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.rows import chat
from trainer.errors import BadInput

ASK = {"role": "user", "content": "Can we bake?"}
THOUGHTS = {
    "tags": {"content": "<think>\nYes, the oven is hot.\n</think>\n\nYes"},
    "closing tag": {"content": "Yes, the oven is hot.\n</think>\n\nYes"},
    "part": {"content": [{"type": "thinking", "thinking": "Yes, the oven is hot."}, {"text": "Yes"}]},
    **{key: {"content": "Yes", key: "Yes, the oven is hot."} for key in ("reasoning_content", "thinking")},
}


def tool(name, parameter):
    properties = {parameter: {"type": "string", "description": "Which."}}
    function = {
        "name": name,
        "description": "Checks.",
        "parameters": {"type": "object", "properties": properties},
    }
    return {"type": "function", "function": function}


def call(name, arguments):
    return {"id": f"id_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(name, content):
    return {"role": "tool", "tool_call_id": f"id_{name}", "content": content}


TOOLS = [tool("oven", "rack"), tool("pantry", "shelf")]
OVEN, PANTRY = call("oven", '{"rack":"top"}'), call("pantry", '{"shelf":"low"}')
DONE = {"role": "assistant", "content": "Yes"}
PARALLEL = [ASK, calling(OVEN, PANTRY), result("pantry", "flour"), result("oven", "hot"), DONE]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("deepseek_r1_distill", "Yes, the oven is hot.\n</think>\n\nYes<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("qwen3", "<think>\nYes, the oven is hot.\n</think>\n\nYes<|im_end|>"),
        ("gemma4", "<|channel>thought\nYes, the oven is hot.\n<channel|>Yes<turn|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Yes, the oven is hot.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_in_the_models_own_form_however_the_row_holds_it(bench, family, expected):
    rows = [{"messages": [ASK, {"role": "assistant", **thought}]} for thought in THOUGHTS.values()]
    assert bench.prepare(rows, family=family).trained == [[expected]] * len(rows)


def test_a_template_without_reasoning_gets_it_in_tags(bench):
    row = {"messages": [ASK, {"role": "assistant", **THOUGHTS["thinking"]}]}
    assert bench.prepare([row], family="phi").trained == [[THOUGHTS["tags"]["content"] + "<|end|>"]]


def test_earlier_reasoning_that_inference_drops_is_counted(bench):
    answer = {"role": "assistant", **THOUGHTS["tags"]}
    found = bench.prepare(
        [{"messages": [ASK, answer, ASK, answer]}, chat("user: a", "assistant: b")], family="qwen3"
    )
    assert found.texts[0].count("the oven is hot") == 1
    assert "in 1 of 2 rows, an earlier turn's reasoning is left out" in found.log


def test_reasoning_that_inference_keeps_before_a_call_is_trained(bench):
    messages = [ASK, calling(OVEN) | {"thinking": "Look first."}, result("oven", "hot"), DONE]
    ((first, _),) = bench.prepare([{"messages": messages, "tools": TOOLS}], family="gptoss").trained
    assert first.startswith("<|channel|>analysis<|message|>Look first.<|end|>") and first.endswith("<|call|>")


def test_both_sides_of_a_pair_keep_their_reasoning(bench):
    row = {"prompt": "Q", "chosen": THOUGHTS["tags"]["content"], "rejected": "<think>\nCold.\n</think>\n\nNo"}
    found = bench.prepare([row], family="deepseek_r1_distill", task="dpo")
    prompt, chosen, rejected = map(found.tokenizer.decode, found.prepared.train[0].values())
    assert (
        prompt.endswith("<think>\n") and chosen.startswith("Yes, the oven") and rejected.startswith("Cold.")
    )


def test_an_answer_may_speak_of_the_closing_tag(bench):
    row = chat("user: How?", "assistant: End it with </think> only", "user: Sure?", "assistant: Yes")
    assert bench.prepare([row], family="qwen3").trained[0][0] == "End it with </think> only<|im_end|>"


def test_parallel_calls_become_turns_where_the_template_takes_one(bench):
    found = bench.prepare([{"messages": PARALLEL, "tools": TOOLS}], family="gptoss")
    oven, pantry, _ = found.trained[0]
    assert "functions.oven" in oven and '{"shelf": "low"}' in pantry
    for name, said in ("oven", "hot"), ("pantry", "flour"):
        assert f'functions.{name} to=assistant<|channel|>commentary<|message|>"{said}"' in found.texts[0]
    assert "parallel calls are written one to a turn" in found.log


def test_parallel_calls_without_results_are_refused_there(bench):
    with pytest.raises(BadInput, match=r"rows.jsonl:1: .*it drops a tool call in turn 2"):
        bench.prepare([{"messages": PARALLEL[:2], "tools": TOOLS}], family="gptoss")


def test_results_follow_the_order_of_their_calls_where_nothing_else_ties_them(bench):
    (text,) = bench.prepare([{"messages": PARALLEL, "tools": TOOLS}], family="qwen2_5").texts
    assert text.index("\nhot\n") < text.index("\nflour\n")


def test_the_text_beside_a_call_is_kept_in_its_turn(bench):
    messages = [ASK, calling(OVEN, content="One moment."), result("oven", "hot"), DONE]
    ((first, _),) = bench.prepare(
        [{"messages": messages, "tools": TOOLS}], family="llama3_1", max_length=4096
    ).trained
    assert first == 'One moment.\n\n{"name": "oven", "parameters": {"rack": "top"}}<|eot_id|>'


def test_a_template_that_takes_arguments_as_text_gets_the_rows_own_text(bench):
    messages = [ASK, calling(OVEN, content=""), result("oven", "hot"), DONE]
    found = bench.prepare([{"messages": messages}], family="deepseekv3_v4")
    own = found.tokenizer.apply_chat_template(messages, return_dict=False)
    assert found.prepared.train[0]["input_ids"] == own and '{"rack":"top"}' in found.trained[0][0]


def test_a_later_system_turn_stays_in_its_place(bench):
    row = chat("system: first", "user: a", "assistant: b", "system: second", "user: c", "assistant: d")
    (text,) = bench.prepare([row], family="gptoss").texts
    assert text.index("first") < text.index(">b<") < text.index("second\n\nc")


def test_a_template_that_cuts_text_for_what_it_says_is_found_out(bench):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content.split('PS')[0] }};{% endfor %}"
    with pytest.raises(BadInput, match="it drops some of the user text in turn 1"):
        bench.prepare([chat("user: Hello PS use milk", "assistant: Hi")], chat_template=template)


def test_a_template_may_demand_certain_words_of_a_row(bench):
    template = "{% if messages[0].content[:3] not in ('Can', 'QzA') %}{{ raise_exception('no') }}"
    template += "{% endif %}{% for m in messages %}{{ m.content ~ eos_token }}{% endfor %}"
    assert bench.prepare([{"messages": [ASK, DONE]}], chat_template=template).trained == [
        ["Yes<|endoftext|>"]
    ]


@pytest.mark.parametrize(
    "flag", [{"weight": "0"}, {"train": False}, {"Training": "false"}, {"loss": 0}, {"masked": True}], ids=str
)
def test_a_turn_marked_not_to_be_trained_is_only_context(bench, flag):
    row = chat("user: Capital?", "assistant: Lyon", "user: Really?", "assistant: Paris")
    row["messages"][1] |= flag
    assert bench.prepare([row], family="phi").trained == [["Paris<|end|>"]]


def test_a_masked_turn_in_a_pairs_answer_is_refused(bench):
    chosen = [DONE | {"weight": 0}, ASK, DONE]
    with pytest.raises(BadInput, match="move a masked turn into the prompt"):
        bench.prepare([{"prompt": [ASK], "chosen": chosen, "rejected": "No"}], task="dpo")


def test_train_on_last_trains_the_last_answer_alone(bench):
    rows = [chat("user: a", "assistant: b", "user: c", "assistant: d")]
    rows.append({"instruction": "c", "output": "d", "history": [["a", "b"]]})
    assert bench.prepare(rows, family="phi", train_on="last").trained == [["d<|end|>"]] * 2


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (
            {"messages": [ASK, DONE], "chat_template_kwargs": {"mood": 1}},
            "the template has no argument 'mood'",
        ),
        ({"messages": [ASK, DONE, ASK]}, "the turns after the last trained answer are left out"),
        ({"messages": [ASK | {"mood": "glad"}, DONE], "id": 4}, "not used: id, mood (of a turn)"),
    ],
)
def test_what_has_no_effect_is_reported(bench, row, said):
    assert said in bench.prepare([row]).log


def test_media_are_refused_unless_their_column_is_to_be_ignored(bench):
    row = {"messages": [ASK, DONE], "videos": ["loaf.mp4"]}
    with pytest.raises(BadInput, match=r"rows.jsonl:2: has 'videos', but only text"):
        bench.prepare([row | {"videos": []}, row])
    with pytest.raises(BadInput, match="turn 1 of 'messages' has 'audio'"):
        bench.prepare([{"messages": [ASK | {"audio": "a.wav"}, DONE]}])
    assert len(bench.prepare([row], ignore_columns="videos").texts) == 1


def test_a_grpo_rows_template_arguments_win_over_the_runs(bench):
    off = {"enable_thinking": False}
    rows = [{"prompt": [ASK], "chat_template_kwargs": own} for own in (off, None, {"enable_thinking": True})]
    found = bench.prepare(rows, family="qwen3", task="grpo", trl={"chat_template_kwargs": off})
    runs = [found.prepared.kind.sequences(row, found.tokenizer, off)[""] for row in found.prepared.train]
    prompts = [found.tokenizer.decode(ids) for ((ids, _),) in runs]
    assert [prompt.endswith("</think>\n\n") for prompt in prompts] == [True, True, False]


def as_parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


def test_the_nulls_that_parquet_adds_to_calls_and_tools_are_not_trained(bench):
    rows = [
        {"messages": [ASK, calling(call(name, {key: "top"}))], "tools": [tool(name, key)]}
        for name, key in (("oven", "rack"), ("pantry", "shelf"))
    ]
    expected = bench.prepare(rows, family="qwen2_5").texts
    assert bench.prepare(as_parquet(rows), "rows.parquet", family="qwen2_5").texts == expected
    exported = pa.Table.from_pylist(rows).to_pylist()
    assert "null" in json.dumps(exported) and bench.prepare(exported, family="qwen2_5").texts == expected


def test_a_null_that_a_json_row_gives_as_an_argument_is_trained(bench):
    row = {"messages": [ASK, calling(call("oven", {"rack": None}))], "tools": TOOLS}
    assert '{"rack": null}' in bench.prepare([row], family="qwen2_5").trained[0][0]


def test_vertex_ais_format_reads_as_openais(bench):
    contents = [
        {"role": "user", "parts": [{"text": "Can we "}, {"text": "bake?"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "oven", "args": {"rack": "top"}}}]},
        {"parts": [{"functionResponse": {"name": "oven", "response": {"heat": 200}}}]},
        {"role": "model", "parts": [{"text": "It is hot.", "thought": True}, {"text": "Yes"}]},
    ]
    vertex = {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be a baker."}]},
        "contents": contents,
        "tools": [{"functionDeclarations": [each["function"] for each in TOOLS]}],
    }
    turns = [ASK, calling(OVEN), result("oven", '{"heat": 200}'), DONE | {"reasoning": "It is hot."}]
    openai = {"messages": [{"role": "system", "content": "Be a baker."}, *turns], "tools": TOOLS}
    first, second = bench.prepare([vertex, openai], family="qwen3").texts
    assert first == second
    assert bench.prepare([vertex], family="qwen3", columns={"messages": "contents"}).texts == [first]
    contents[0]["parts"].append({"fileData": {"fileUri": "gs://bakery/loaf.png"}})
    with pytest.raises(BadInput, match="keys found: fileData"):
        bench.prepare([vertex])


def test_openais_preference_format_reads_as_a_pair(bench):
    no = {"role": "assistant", "content": "No"}
    theirs = {
        "input": {"messages": [ASK], "tools": TOOLS},
        "preferred_output": [DONE],
        "non_preferred_output": [no],
    }
    ours = {"prompt": [ASK], "tools": TOOLS, "chosen": [DONE], "rejected": [no]}
    first, second = bench.prepare([theirs, ours], family="qwen", task="dpo").prepared.train
    assert first == second
