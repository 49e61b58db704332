"""A column that looks meant to affect training is refused until it is mapped or ignored."""

import re

import pytest
import yaml

from tests.fixtures.examples import read, said
from tests.fixtures.rows import chat
from trainer.datasets.rows import UnusedColumn

PAIR = {"question": "Q", "answer": "A"}
ASK, ANSWER = chat("user: Q", "assistant: A")["messages"]
SIDES = {"chosen": [ASK, ANSWER], "rejected": [ASK, ANSWER | {"content": "B"}]}


def turns(**keys):
    return {"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER | keys]}


def texts(name, values):
    return [{"text": f"Note {number}", name: value} for number, value in enumerate(values)]


def lines(problem):
    """Returns the settings that a problem offers."""
    return [yaml.safe_load(line) for line in re.findall(r"`((?:ignore_)?columns: .*?)`", problem.message)]


REFUSED = [
    ("label", [PAIR | {"label": False}], "sft"),
    ("Gold Label", [PAIR | {"Gold Label": "x"}], "sft"),
    ("weight", [PAIR | {"weight": 0}], "sft"),
    ("sampleWeight", [PAIR | {"sampleWeight": 2}], "sft"),
    ("margin", [SIDES | {"margin": 1.5}], "reward"),
    ("loss-mask", [turns() | {"loss-mask": [0, 1]}], "sft"),
    ("is_correct", [PAIR | {"is_correct": True}, PAIR | {"is_correct": "FALSE"}], "sft"),
    ("rating", [PAIR | {"rating": "Thumbs down"}], "sft"),
    ("System message", [PAIR | {"System message": "S"}], "sft"),
    ("system_prompt", [PAIR | {"system": "S", "system_prompt": "T"}], "sft"),
    ("system", [{"system": "S", **chat("system: T", "user: Q", "assistant: A")}], "sft"),
    ("system", [{"system": "S", "text": "A"}], "sft"),
    ("system", [{"system": "S", "chosen": "It is A", "rejected": "It is B"}], "dpo"),
    ("reasoning", [PAIR | {"reasoning": "Since R."}], "sft"),
    ("mask", [turns(mask=True)], "sft"),
    ("weight", [turns(weight=0.5)], "sft"),
    ("audio", [turns(audio="a.wav")], "sft"),
    ("train", [{"messages": [ASK | {"train": True}, ANSWER]}], "sft"),
    ("prompt", [SIDES | {"prompt": "Another"}], "dpo"),
    ("weight", [SIDES | {"weight": 2}], "dpo"),
    ("weight", [PAIR | {"label": True, "weight": 2}], "kto"),
    ("image", [PAIR | {"image": "a.png"}], "grpo"),
    ("mood", texts("mood", ["glad", "sad"]), "sft"),
    ("Stars: 1-5", texts("Stars: 1-5", [1, 5, 3]), "sft"),
    ("desk", texts("desk", range(40)) * 2, "sft"),
    ("tags", texts("tags", [["a"], ["a", "b"]]), "sft"),
    ("label", texts("label", [0]), "sft"),
]


@pytest.mark.parametrize(("column", "rows", "task"), REFUSED, ids=[each[0] for each in REFUSED])
def test_it_is_refused_once_and_ignoring_it_changes_no_row(tmp_path, column, rows, task):
    def examples(found):
        return [(each.prompt, each.answer, each.rejected) for _, each in found]

    before, (problem,) = read(tmp_path, rows * 30, task, ignore_columns=["notes"])
    assert isinstance(problem, UnusedColumn) and problem.column == column and problem.line
    assert lines(problem)[-1] == {"ignore_columns": ["notes", column]}
    after, problems = read(tmp_path, rows * 30, task, **lines(problem)[-1])
    assert not problems and examples(after) == examples(before)


PASSED = {
    "metadata": ([PAIR | {"category": "qa", "id": 1, "source": "web", "score": 0, "rating": 1}], "sft"),
    "like names": ([PAIR | {"operating_system": "x", "weight_kg": 2, "used_in_training": "no"}], "sft"),
    "empty": ([PAIR | {"label": "", "weight": None, "mask": []}], "sft"),
    "a switch": ([PAIR | {"reasoning": "off", "correct": True}], "sft"),
    "a copy": ([{"system_message": "S", **chat("system: S", "user: Q", "assistant: A")}], "sft"),
    "whole weights": ([{"messages": [ASK | {"weight": 1}, ANSWER | {"weight": 1.0, "lang": "en"}]}], "sft"),
    "a judge's": ([SIDES | {"rationale": "It is shorter.", "rating": [4, 2]}], "dpo"),
    "for the rewards": ([PAIR | {"label": 1, "weight": 2}], "grpo"),
    "ids": (texts("doc_id", [1, 2, 3]), "sft"),
    "one value": (texts("language", ["en"] * 3), "sft"),
    "many values": (texts("author", range(30)), "sft"),
}


@pytest.mark.parametrize(("rows", "task"), PASSED.values(), ids=PASSED)
def test_other_columns_pass(tmp_path, rows, task):
    found, problems = read(tmp_path, rows, task)
    assert not problems and [record for record, _ in found] == rows


@pytest.mark.parametrize(
    ("table", "columns", "first"),
    [
        ("Text,No\nHi,a\nHo,b\nHa,a\n", {}, ["Hi", "a"]),
        ('messages,history\n"[[""Q"", ""A""]]","[[""q"", ""a""]]"\n', {}, ["q", "a", "Q", "A"]),
        ("Ask,Say,Sys prompt\nQ,A,S\n", {"prompt": "Ask", "completion": "Say"}, ["S", "Q", "A"]),
    ],
)
def test_the_line_that_is_offered_maps_the_column(tmp_path, table, columns, first):
    _, (problem,) = read(tmp_path, table, columns=columns)
    rows, problems = read(tmp_path, table, **lines(problem)[0])
    assert not problems and said(rows)[0] == first


def test_they_are_reported_beside_broken_rows(tmp_path):
    _, problems = read(tmp_path, [PAIR | {"label": 0}, {"x": 1}, PAIR | {"label": 0, "weight": 0}])
    assert [(each.line, getattr(each, "column", None)) for each in problems] == [
        (1, "label"),
        (2, None),
        (3, "weight"),
    ]


def test_an_ignored_label_still_reaches_the_scores_and_an_entry_that_names_it(tmp_path):
    entries = [{}, {"columns": {"completion": "label"}}]
    row = PAIR | {"label": "L"}
    rows, _ = read(tmp_path, [row | {"phone": 1}], ignore_columns=["label", "phone"], entries=entries)
    assert said(rows) == [["Q", "A"], ["Q", "L"]] and rows[0][0] == row


def test_a_system_prompt_that_no_row_can_take_is_refused(tmp_path):
    _, (problem,) = read(tmp_path, [{"text": "A"}], system="S")
    assert problem.key == "data.system"
    assert not read(tmp_path, [{"text": "A"}, PAIR], system="S")[1]
