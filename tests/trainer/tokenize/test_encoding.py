import re

import pytest
from datasets import Dataset

from tests.fixtures.families import FAMILIES
from tests.fixtures.rows import chat
from trainer.chat.tokenizer import stop_token_ids
from trainer.errors import BadInput
from trainer.spec import Recipe
from trainer.tokenize import prepare
from trainer.tokenize.account import summary

pytestmark = pytest.mark.slow

TWO_TURNS = chat("user: France?", "assistant: Paris", "user: And Italy?", "assistant: Rome")
CALL = {"id": "call_7", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "weather", "description": "Tells the weather"}}],
    "messages": [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_7", "content": "minus three"},
        *chat("assistant: Yes", "user: Thanks", "assistant: Welcome")["messages"],
    ],
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def trained(text):
    return re.findall(r"\[\[(.*?)\]\](?!\])", text, re.DOTALL)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", ["Paris<|eot_id|>", "Rome<|eot_id|>"]),
        ("qwen", ["Paris<|im_end|>", "<think></think>Rome<|im_end|>"]),
        ("gemma", ["Paris<end_of_turn>", "Rome<end_of_turn>"]),
        ("mistral", [" Paris</s>", " Rome</s>"]),
        ("phi", ["Paris<|end|>", "Rome<|end|>"]),
        ("gpt2", [" Paris<|endoftext|>", " Rome<|endoftext|>"]),
    ],
)
def test_the_assistants_turns_are_trained_with_their_end_token(bench, family, expected):
    assert trained(bench.prepare([TWO_TURNS], family=family).texts[0]) == expected


@pytest.mark.parametrize("family", ["qwen", "gemma", "mistral", "phi", "gpt2"])
def test_the_tokens_are_the_templates_own(bench, family):
    result = bench.prepare([TWO_TURNS], family=family)
    ids = result.prepared.train[0]["input_ids"]
    whole = result.tokenizer.apply_chat_template(TWO_TURNS["messages"], return_dict=False)
    assert whole[: len(ids)] == ids
    assert result.tokenizer.decode(whole[len(ids) :]) in ("", "\n", "\n<|endoftext|>")


@every_family
def test_every_whole_row_ends_in_a_trained_stop_token_though_eos_pads(bench, family):
    rows = [TWO_TURNS, {"prompt": "France?", "completion": " Paris"}, {"text": "Paris"}]
    result = bench.prepare([*rows, chat("user: a", "assistant: b", "user: c")], family=family)
    assert result.tokenizer.pad_token == result.tokenizer.eos_token
    assert len(result.prepared.train) == 4
    for row in result.prepared.train:
        assert row["labels"][-1] == row["input_ids"][-1] != row["input_ids"][-2]
        assert row["labels"][-1] in stop_token_ids(result.tokenizer)


@pytest.mark.parametrize("family", ["llama", "gemma", "mistral", "base"])
def test_there_is_exactly_one_bos(bench, family):
    _, bos, eos, *_ = FAMILIES[family]
    rows = [TWO_TURNS, {"prompt": "a", "completion": "b"}, {"text": "a"}, {"text": f"{bos}a{eos}"}]
    result = bench.prepare(rows, family=family)
    for row in result.prepared.train:
        assert [i for i, token in enumerate(row["input_ids"]) if token == result.tokenizer.bos_token_id] == [
            0
        ]
    assert result.texts[2] == result.texts[3] == f"[[{bos}a{eos}]]"


@every_family
def test_a_system_turn_and_two_user_turns_in_a_row_are_kept_and_not_trained(bench, family):
    (text,) = bench.prepare(
        [chat("system: Be brief", "user: Hello", "user: France?", "assistant: Paris")], family=family
    ).texts
    assert re.fullmatch(
        r"[^{}]*Be brief.*Hello.*France\?.*\[\[( |<think></think>)?Paris<[^<]*>\]\]", text, re.DOTALL
    )
    assert len(trained(text)) == 1


@every_family
def test_tool_calls_are_trained_and_their_results_are_not(bench, family):
    (text,) = bench.prepare([WITH_TOOLS], family=family).texts
    call, yes, welcome = trained(text)
    end = FAMILIES[family][-1]
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in call and call.endswith(end)
    assert yes.strip() == f"Yes{end}" and welcome.endswith(f"Welcome{end}")
    assert "Tells the weather" in text and "minus three" in text
    assert ("<tool_call>" in call) == (family not in ("qwen", "mistral"))


def test_a_template_that_rewrites_earlier_turns_is_trained_as_it_writes_them(bench):
    row = chat("user: a", "assistant: <think>hm</think>b", "user: b", "assistant: <think>so</think>b")
    assert trained(bench.prepare([row], family="qwen").texts[0]) == [
        "b<|im_end|>",
        "<think>so</think>b<|im_end|>",
    ]


def test_an_answer_that_repeats_the_question_or_holds_the_end_token_is_found(bench):
    row = chat("user: user", "assistant: user", "user: model", "assistant: write <end_of_turn> last")
    expected = ["user<end_of_turn>", "write <end_of_turn> last<end_of_turn>"]
    assert trained(bench.prepare([row], family="gemma").texts[0]) == expected


def test_a_template_with_no_end_token_gets_eos_after_the_last_answer(bench):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    template += "{{ 'assistant:' * add_generation_prompt }}"
    assert bench.prepare([TWO_TURNS], chat_template=template).texts == [
        "user:France?;assistant:[[Paris;]]user:And Italy?;assistant:[[Rome;<|endoftext|>]]"
    ]


def test_a_greeting_before_the_first_question_is_trained(bench):
    (text,) = bench.prepare([chat("assistant: Hello", "user: a", "assistant: b")], family="phi").texts
    assert trained(text) == ["Hello<|end|>", "b<|end|>"]


def test_a_turn_of_weight_zero_is_only_context(bench):
    first, *rest = TWO_TURNS["messages"]
    row = {"messages": [first, rest[0] | {"weight": 0}, *rest[1:]]}
    assert trained(bench.prepare([row], family="phi").texts[0]) == ["Rome<|end|>"]


def test_todays_date_stays_out_of_the_rows(bench):
    assert "Today: 26 Jul 2024" in bench.prepare([TWO_TURNS], family="llama").texts[0]


def test_a_row_that_the_template_refuses_is_named(bench):
    with pytest.raises(BadInput, match=r"rows.jsonl:2: the chat template refuses it \(start as the user\)"):
        bench.prepare([TWO_TURNS, chat("assistant: a", "user: b", "assistant: c")], family="gemma")


def test_a_prompt_and_its_completion_are_joined_only_without_a_template(bench):
    rows = [{"prompt": "France:", "completion": " Paris"}]
    joined = bench.prepare(rows, family="base")
    assert joined.texts == ["<s>France:[[ Paris</s>]]"]
    assert joined.tokenizer.chat_template is None
    assert bench.prepare(rows, family="mistral", chat_template="none").texts == joined.texts
    assert bench.prepare(rows, family="mistral").texts == ["<s>[INST] France:[/INST][[  Paris</s>]]"]
    with pytest.raises(BadInput, match="a conversation needs a chat template"):
        bench.prepare([TWO_TURNS], chat_template="none")


def test_rows_that_lose_every_label_are_dropped_and_the_others_cut(bench):
    rows = [
        {"prompt": "x" * p, "completion": "7" * c}
        for p, c in ((5, 4), (5, 5), (9, 3), (10, 1), (2, 0), (0, 2))
    ]
    result = bench.prepare(rows, max_length=10)
    assert result.texts == ["xxxxx[[7777<|endoftext|>]]", "xxxxx[[77777]]", "xxxxxxxxx[[7]]"]
    assert summary(result.prepared) == [
        "3 rows to train on",
        "data.train: 2 of 6 rows cut to train.max_length",
        "data.train: 1 of 6 rows dropped for a prompt that fills train.max_length (first: rows.jsonl:4)",
        "data.train: 1 of 6 rows dropped for no answer, or an empty one (first: rows.jsonl:5)",
        "data.train: 1 of 6 rows dropped for an empty prompt (first: rows.jsonl:6)",
    ]


@every_family
def test_a_cut_row_is_the_start_of_the_whole_one(bench, family):
    turns = [turn for _ in range(200) for turn in ("user: What is the capital", "assistant: Paris")]
    (whole,) = bench.prepare([chat(*turns)], family=family, max_length=10_000).prepared.train
    for length in (57, 58, 59):
        prepared = bench.prepare(train="rows.jsonl", family=family, max_length=length).prepared
        assert prepared.train[0] == {column: ids[:length] for column, ids in whole.items()}
        assert prepared.counts.cut == 1


def test_it_is_refused_if_no_row_is_left(bench):
    with pytest.raises(BadInput, match=r"data.train: no row is left.*raise train.max_length"):
        bench.prepare([TWO_TURNS], max_length=3)


def test_a_tokenizer_without_offsets_gives_the_same_rows(bench, monkeypatch):
    result = bench.prepare([TWO_TURNS, WITH_TOOLS], family="gemma")
    monkeypatch.setattr(type(result.tokenizer), "is_fast", False)
    slow = prepare(Recipe(model="m", data={"train": "rows.jsonl"}), result.tokenizer, bench.folder / "other")
    assert slow.fingerprint == result.prepared.fingerprint


@pytest.mark.parametrize("family", ["qwen", "gemma", "mistral", "phi", "base"])
def test_preference_pairs_get_the_tokens_that_trl_gives_them(bench, family):
    from accelerate import PartialState
    from trl import DPOConfig, DPOTrainer

    row = {"prompt": "What is the capital", "chosen": " Paris", "rejected": " Rome"}
    if family != "base":
        row = {
            key: [{"role": "user" if key == "prompt" else "assistant", "content": row[key]}] for key in row
        }
    result = bench.prepare([row], family=family, task="dpo")
    PartialState(cpu=True)
    stock = DPOTrainer.__new__(DPOTrainer)
    stock._tokenizer = result.tokenizer
    arguments = DPOConfig(use_cpu=True, bf16=False)
    expected = stock._prepare_dataset(Dataset.from_list([row]), result.tokenizer, arguments, "train")
    assert result.prepared.train[0] == expected.remove_columns(list(row))[0]


def test_preference_pairs_are_cut_and_dropped_like_other_rows(bench):
    rows = [{"prompt": "x" * length, "chosen": "7", "rejected": "88888"} for length in (3, 6)]
    result = bench.prepare(rows, task="dpo", max_length=6)
    texts = [[result.tokenizer.decode(ids) for ids in row.values()] for row in result.prepared.train]
    assert texts == [["xxx", "7<|endoftext|>", "888"]]
    assert (result.prepared.counts.cut, sum(result.prepared.counts.dropped.values())) == (1, 1)


def test_grpo_rows_keep_their_columns_for_the_reward_functions(bench):
    rows = [
        {"question": "1+1?", "answer": 2, "environment": "sums"},
        {"question": "Bond?", "answer": "007", "tags": [1]},
    ]
    assert list(
        bench.prepare(
            [*rows, {"question": "x" * 99}], family="phi", task="grpo", max_length=50
        ).prepared.train
    ) == [
        {
            "prompt": chat("user: 1+1?")["messages"],
            "reference": "2",
            "question": "1+1?",
            "answer": 2,
            "tags": None,
        },
        {"prompt": chat("user: Bond?")["messages"], "reference": "007", **rows[1]},
    ]


def test_grpo_takes_a_conversations_last_answer_as_the_reference(bench):
    (row,) = bench.prepare([TWO_TURNS], family="phi", task="grpo").prepared.train
    assert (row["prompt"], row["reference"]) == (TWO_TURNS["messages"][:3], "Rome")


@pytest.mark.parametrize("task", ["sft", "dpo", "grpo"])
def test_a_question_is_the_prompt_as_the_model_is_asked_it(bench, task):
    row = {"question": "France?", "answer": "Paris", "chosen": "Paris", "rejected": "Rome"}
    result = bench.prepare([row], family="gemma", task=task, eval="rows.jsonl")
    (found,) = result.prepared.questions
    assert (
        result.tokenizer.decode(found.prompt_ids)
        == "<bos><start_of_turn>user\nFrance?<end_of_turn>\n<start_of_turn>model\n"
    )
    assert found.reference == "Paris"
    if task != "grpo":  # as a row is divided if its template can't write the prompt alone
        prompt, answer = result.prepared.kind.prompt_and_answer(result.prepared.train[0])
        assert prompt == found.prompt_ids
        assert result.tokenizer.decode(answer, skip_special_tokens=True).strip() == "Paris"
