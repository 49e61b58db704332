"""`data.prompt`, and a list in `data.columns.completion`."""

import pytest
from pydantic import ValidationError

from tests.fixtures.examples import read, said
from tests.fixtures.rows import chat
from trainer.spec.data import Data

LOANS = """Loans in May

Ref,Reader's note,Shelf no.,Branch
1,"Torn {cover}, {Ref}",0042,Zürich
2,Wet,,
3,,1,Bern
"""
ANSWER = {"completion": ["branch", "Shelf No."]}


def test_a_table_gives_a_prompt_and_a_json_answer(tmp_path):
    rows, problems = read(tmp_path, LOANS, prompt="{{Sort}} {READER'S NOTE}!", columns=ANSWER)
    assert not problems
    assert said(rows) == [
        ["{Sort} Torn {cover}, {Ref}!", '{"branch": "Zürich", "Shelf No.": "0042"}'],
        ["{Sort} Wet!", ""],
        ["", '{"branch": "Bern", "Shelf No.": "1"}'],
    ]


def test_a_row_with_nothing_to_ask_or_to_answer_is_counted_as_dropped(bench):
    result = bench.prepare(LOANS, "loans.csv", prompt="Sort: {Reader's note}", columns=ANSWER)
    assert len(result.texts) == 1 and result.texts[0].startswith("User: Sort: Torn")
    assert sum(result.prepared.counts.dropped.values()) == 2


def test_json_values_keep_their_types_and_are_never_taken_for_turns(tmp_path):
    row = {"q": ["a", 1], "role": "assistant", "content": None, "n": 7, "ok": False, "more": {"é": [1.5]}}
    names = ["role", "content", "n", "ok", "more"]
    rows, _ = read(tmp_path, [row], prompt="{q}{content}", columns={"completion": names})
    answer = '{"role": "assistant", "content": null, "n": 7, "ok": false, "more": {"é": [1.5]}}'
    assert said(rows) == [['["a", 1]', answer]]
    rows, _ = read(tmp_path, [row], columns={"prompt": "role", "completion": ["n"]})
    assert said(rows) == [["assistant", '{"n": 7}']]


@pytest.mark.parametrize(
    ("task", "rest"),
    [
        ("sft", {"answer": "A", "input": "unused"}),
        ("sft", {"answer": "A", **chat("user: other", "assistant: other")}),
        ("dpo", {"chosen": "A", "rejected": "B"}),
        ("reward", {"chosen": "A", "rejected": "B"}),
        ("kto", {"answer": "A", "label": False}),
        ("grpo", {"answer": "A"}),
    ],
)
def test_every_task_takes_the_prompt_and_its_wording_leaves_what_is_asked(tmp_path, task, rest):
    row = {"a.b": "pear", "label text": "fig", **rest}
    for prompt, text in (
        ("{a.b} or {label text}?", "pear or fig?"),
        ("{Label Text}/{a.b}/{a.b}", "fig/pear/pear"),
    ):
        rows, problems = read(tmp_path, [row], task, prompt=prompt)
        assert (said(rows), rows[0][1].asked, rows[0][0], problems) == ([[text, "A"]], "fig pear", row, [])


def test_an_entrys_own_prompt_or_columns_win(tmp_path):
    row = {"q": "Q", "r": "R", "answer": "A"}
    entries = [{}, {"prompt": "own {r}"}, {"columns": {"prompt": "r"}}, {"columns": {"completion": "r"}}]
    rows, _ = read(tmp_path, [row], prompt="all {q}", entries=entries)
    assert said(rows) == [["all Q", "A"], ["own R", "A"], ["R", "A"], ["all Q", "R"]]
    rows, _ = read(
        tmp_path, [row], columns={"prompt": "q", "completion": "r"}, entries=[{"prompt": "{answer}"}]
    )
    assert said(rows) == [["A", "R"]]


@pytest.mark.parametrize(
    ("content", "data", "words"),
    [
        (LOANS, {"prompt": "{Rev}", "columns": ANSWER}, "no 'Rev', which data.prompt names"),
        (LOANS, {"prompt": "{Ref}", "columns": {"completion": ["Brunch"]}}, "did you mean 'Branch'?"),
        (LOANS, {"prompt": "{Ref}"}, "name its column in data.columns.completion"),
        ([{"q": 1, "answer": 2}], {"prompt": "{q:>5}"}, "has no 'q:>5'"),
        ([{"q": 1, "answer": 2}], {"prompt": '{q} as {"sum": 1}'}, "write {{ and }} for braces"),
        ("q,Q,answer\n1,2,3\n", {"prompt": "{q}"}, "two columns named 'q'"),
    ],
)
def test_a_column_that_is_not_there_is_named(tmp_path, content, data, words):
    _, (problem,) = read(tmp_path, content, **data)
    assert words in problem.message


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"prompt": "Sort {{this}}"}, "names no column"),
        ({"prompt": "{a} }"}, "has a '}' with no column's name"),
        ({"prompt": "{a} {}"}, "has a '{}' with no column's name"),
        ({"prompt": {"a": None}}, "put it in quotes"),
        ({"prompt": "{a}", "columns": {"text": "a"}}, "remove columns.text, or prompt"),
        (
            {"train": {"path": "d", "prompt": "{a}", "columns": {"prompt": "a"}}},
            "entry 1: prompt and columns",
        ),
        ({"columns": {"completion": []}}, "a column's name, or a list of them"),
        ({"columns": {"completion": ["a b", "A_b"]}}, "lists a column twice"),
    ],
)
def test_mistakes_in_the_keys_are_refused(data, words):
    with pytest.raises(ValidationError) as raised:
        Data(**{"train": "d"} | data)
    (error,) = raised.value.errors()
    assert words in error["msg"]
