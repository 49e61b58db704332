import json

import pytest

from tests.fixtures.rows import chat
from trainer.errors import BadInput

ONE_TURN = "User: Q\n\nAssistant:[[ A<|endoftext|>]]"
WITH_INPUT = "User: Q\n\nI\n\nAssistant:[[ A<|endoftext|>]]"


def sharegpt(*turns):
    return [{"from": m["role"], "value": m["content"]} for m in chat(*turns)["messages"]]


SHAPES = {
    "OpenAI": (chat("user: Q", "assistant: A"), ONE_TURN),
    "ShareGPT": ({"conversations": sharegpt("human: Q", "gpt: A")}, ONE_TURN),
    "other role names": ({"conversation": sharegpt("USER: Q", "Model: A")}, ONE_TURN),
    "turns as JSON text": ({"messages": json.dumps(sharegpt("human: Q", "bot: A"))}, ONE_TURN),
    "content in parts": (
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Q"}]},
                {"role": "assistant", "content": [{"type": "text", "value": "A"}], "tool_calls": None},
            ]
        },
        ONE_TURN,
    ),
    "a system column": ({"system": "S", **chat("user: Q", "assistant: A")}, f"System: S\n\n{ONE_TURN}"),
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "A", "text": "all of it"}, WITH_INPUT),
    "Alpaca without input": ({"instruction": "Q", "output": "A"}, ONE_TURN),
    "Alpaca with a null input": (
        {"instruction": "Q", "input": None, "response": "A", "history": []},
        ONE_TURN,
    ),
    "Alpaca with history and system": (
        {"instruction": "Q", "input": "", "output": "A", "system": "S", "history": [["q", "a"]]},
        f"System: S\n\nUser: q\n\nAssistant:[[ a<|endoftext|>]]\n{ONE_TURN}",
    ),
    "Dolly": ({"instruction": "Q", "context": "I", "response": "A", "category": "qa"}, WITH_INPUT),
    "question and answer": ({" Question": "Q", "ANSWER": "A", "solution": "unused"}, ONE_TURN),
    "prompt and completion": ({"prompt": "Q", "completion": "A", "input": 3}, "Q[[A<|endoftext|>]]"),
    "prompt and completion as turns": (
        {"prompt": chat("user: Q")["messages"], "completion": chat("assistant: A")["messages"]},
        ONE_TURN,
    ),
    "text": ({"text": "A", "id": 1}, "[[A<|endoftext|>]]"),
}


def test_every_shape_is_recognised_even_within_one_file(bench):
    texts = bench.prepare([row for row, _ in SHAPES.values()]).texts
    assert dict(zip(SHAPES, texts, strict=True)) == {name: text for name, (_, text) in SHAPES.items()}


def test_an_input_is_the_prompt_unless_the_row_has_lost_its_instruction(bench):
    row = {"input": "Q", "output": "A"}
    assert bench.prepare([row]).texts == [ONE_TURN]
    with pytest.raises(BadInput, match=r"rows.jsonl:1: has input but no instruction, unlike line 2"):
        bench.prepare([row, row | {"instruction": "Q"}])


def test_a_conversation_with_an_empty_question_is_dropped(bench):
    prepared = bench.prepare([chat("system: S", "user:  ", "assistant: A"), {"text": "A"}]).prepared
    assert prepared.counts.dropped == {"an empty prompt": 1}


def test_each_instance_of_a_self_instruct_task_is_a_row(bench):
    row = {"instruction": "Q", "instances": [{"input": "", "output": "A"}, {"input": "I", "output": "A"}]}
    assert bench.prepare([row]).texts == [ONE_TURN, WITH_INPUT]


def test_sharegpt_tool_calls_are_the_same_as_openais(bench):
    function, tool = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "description": "d"}
    turns = sharegpt("human: Q", f"function_call: {json.dumps(function)}", "observation: R", "gpt: A")
    openai = chat("user: Q", "assistant: ", "tool: R", "assistant: A")
    openai["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": '{"x": 1}'}}]
    rows = [
        {"conversations": turns, "tools": json.dumps([tool])},
        {**openai, "tools": [{"type": "function", "function": tool}]},
    ]
    first, second = bench.prepare(rows, family="qwen").texts
    assert first == second and f"[[<call>{json.dumps(function)}</call><|im_end|>]]" in first


def test_a_column_may_be_text_in_one_row_and_a_number_in_the_next(bench):
    answers = ['"four"', "4", "1.10", "true"]
    unused = ["1", '"a"', '{"b": [null, NaN]}', '"\\ud83d"']
    lines = [f'{{"question": "Q", "answer": {a}, "id": {u}}}\n' for a, u in zip(answers, unused, strict=True)]
    assert bench.prepare("".join(lines)).texts == [
        ONE_TURN.replace(" A", f" {a}") for a in ("four", 4, "1.10", "true")
    ]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"prompt": "Ticket Text", "completion": "reply"}, ONE_TURN),
        ({"prompt": "ticket text", "completion": "reply", "input": "note"}, WITH_INPUT),
        ({"completion": "reply"}, ONE_TURN.replace("Q", "other")),
        ({"text": "reply"}, "[[A<|endoftext|>]]"),
    ],
)
def test_named_columns_win_over_usual_ones(bench, columns, expected):
    row = {
        "Ticket Text": "Q",
        "reply": "A",
        "note": "I",
        "question": "other",
        **chat("user: x", "assistant: y"),
    }
    assert bench.prepare([row], columns=columns).texts == [expected]


def test_every_form_of_a_preference_pair_gives_the_same_tokens(bench):
    ask, good, bad = chat("user: Q", "assistant: A", "assistant: B")["messages"]
    rows = [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"prompt": [ask], "chosen": [good], "rejected": [bad]},
        {"chosen": [ask, good], "rejected": [ask, bad]},
        {"prompt": "Q", "chosen": [ask, good], "rejected": [ask, bad], "messages": [ask, good]},
        {
            "conversations": sharegpt("human: Q"),
            "chosen": sharegpt("gpt: A")[0],
            "rejected": sharegpt("gpt: B")[0],
        },
    ]
    result = bench.prepare(rows, family="mistral", task="dpo")
    texts = [[result.tokenizer.decode(ids) for ids in row.values()] for row in result.prepared.train]
    assert texts == [["<s>[INST] Q[/INST]", " A</s>", " B</s>"]] * len(rows)


def test_two_whole_texts_share_their_prompt(bench):
    result = bench.prepare(
        [{"chosen": "It is Paris", "rejected": "It is Rome"}], family="mistral", task="dpo"
    )
    texts = [result.tokenizer.decode(ids) for ids in result.prepared.train[0].values()]
    assert texts == ["<s>It is", " Paris</s>", " Rome</s>"]


BROKEN = [
    (
        {"instruction": "Q", "reply": "A"},
        "(keys found: instruction, reply); mend the row, or set data.columns",
    ),
    ({"prompt": "Q", "completion": None}, "keys found: prompt, completion (null)"),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "set task: dpo"),
    ({"prompt": "Q", "completion": {"a": 1}}, "'completion' must be text, but is an object (keys found: a)"),
    ({"prompt": "Q", "Prompt ": "R", "completion": "A"}, "two columns named 'prompt'"),
    ({"prompt": "Q", "completion": "\ud83d"}, "half a character, '\\ud83d'"),
    ({"messages": 3}, "'messages' must be a list"),
    ({"messages": ["hello"]}, "turn 1 of 'messages' must be an object"),
    ({"messages": [{"role": "user", "says": "Q"}]}, "(keys found: role, says)"),
    (chat("user: Q", "narrator: A"), "turn 2 of 'messages' has the role 'narrator'"),
    (chat("user: Q", "function_call: f(1)"), "the tool call in turn 2 of 'messages': isn't valid JSON"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "a part of type 'input_audio'"),
    ({"instruction": "Q", "instances": []}, "instances must be a list of objects"),
    (chat(*["user: Q"] * 10_001), "more than the limit of 10,000 turns"),
    (["Q", "A"], "a row must be an object"),
]


def test_all_broken_rows_are_named_at_once_with_file_line_and_keys(bench):
    with pytest.raises(BadInput) as raised:
        bench.prepare([{"text": "sound"}, *(row for row, _ in BROKEN)])
    for line, (problem, (_, message)) in enumerate(zip(raised.value.problems, BROKEN, strict=True), 2):
        assert (problem.file, problem.line) == ("rows.jsonl", line)
        assert message in problem.message


def test_reading_stops_after_twenty_broken_rows(bench):
    with pytest.raises(BadInput, match="stopped reading after 20") as raised:
        bench.prepare([{"x": 1}] * 500)
    assert len(raised.value.problems) == 21


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"prompt": "questoin"},
            r"has no 'questoin', which data.columns.prompt names \(keys found: question",
        ),
        ({"system": "persnoa"}, "data.columns.system: no row has 'persnoa'; did you mean 'persona'"),
    ],
)
def test_a_misspelt_column_is_an_error(bench, columns, message):
    with pytest.raises(BadInput, match=message):
        bench.prepare([{"question": "Q", "answer": "A", "persona": "S"}], columns=columns)
