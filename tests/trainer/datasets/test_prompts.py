"""Rows to answer need no reference, and lose any that they have."""

import json

import pytest

from trainer.datasets.prompts import PromptFormat, PromptReader
from trainer.datasets.rows import BrokenRow
from trainer.errors import BadInput
from trainer.spec import Data


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def read(tmp_path):
    """Returns each row's turns as their texts, or else its line and error."""

    def rows(content, task="sft", option=None, continues=False, **data):
        file = tmp_path / ("rows.jsonl" if isinstance(content, dict) else "rows.csv")
        file.write_bytes(json.dumps(content).encode() if isinstance(content, dict) else content)
        form = PromptFormat(Data(**{"train": "x"} | data), task, option, continues)
        return [
            f"{row.line}: {row.example}"
            if isinstance(row.example, BrokenRow)
            else [turn["content"] for turn in row.example.prompt]
            for row in PromptReader(str(file), form)
        ]

    return rows


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"question": "Q"}, {}, ["Q"]),
        ({"question": "Q", "answer": "A", "label": 0, "weight": 2}, {}, ["Q"]),
        ({"question": "Q", "answer": {"not": "text"}}, {"system": "S"}, ["S", "Q"]),
        ({"question": "Q", "text": "T"}, {}, ["Q"]),
        ({"messages": turns("Q", "A", "R", "B")}, {}, ["Q", "A", "R"]),
        ({"messages": turns("Q", "A", "R")}, {}, ["Q", "A", "R"]),
        ({"instruction": "Q", "context": ["A", "B"]}, {"columns": {"completion": "context"}}, ["Q"]),
        ({"Mail": "M"}, {"prompt": "Sort {mail}", "columns": {"completion": ["a", "b"]}}, ["Sort M"]),
        ({"Mail": "M", "q": "Q"}, {"option": "Sort {mail}", "columns": {"prompt": "q"}}, ["Sort M"]),
        ({"b": "B"}, {"train": [{"path": "x", "prompt": "{a}?"}, {"path": "y", "prompt": "{b}!"}]}, ["B!"]),
        ({"prompt": "Q"}, {"task": "dpo"}, ["Q"]),
        ({"chosen": turns("Q", "A"), "rejected": turns("Q", "B")}, {"task": "dpo"}, ["Q"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"task": "kto"}, ["Q"]),
        ({"text": "Once"}, {"continues": True}, ["Once"]),
        ({"prompt": "Q", "video": "a.mp4"}, {"ignore_columns": "video"}, ["Q"]),
    ],
)
def test_the_prompt_is_all_but_the_last_answer(read, row, keys, expected):
    assert read(row, **keys) == [expected]


@pytest.mark.parametrize(
    ("content", "keys", "error"),
    [
        (b"id,Mails\n1,M\n", {"prompt": "{Mail}"}, "1: has no 'Mail', which data.prompt names"),
        (b"id,Mails\n1,M\n", {"option": "{Mail}"}, "1: has no 'Mail', which --prompt names"),
        (b"id,Mail\n1,M\n", {}, "1: has no prompt (keys found: id, Mail)"),
        (b"id,text\n1,M\n", {}, "2: has no prompt (keys found: id, text)"),
        (b"id,Mail\n1, \n", {"prompt": "Sort {Mail}", "system": "S"}, "2: has an empty prompt"),
        (b"id,prompt\n1,a,b\n", {}, "2: has 3 cells"),
        ({"prompt": "Q", "video": "a.mp4"}, {}, "1: has 'video', which the model wouldn't see"),
        ({"prompt": "Q", "image": "a.png"}, {}, "1: the image 'a.png' doesn't exist"),
        (
            {"instruction": "Q", "instances": [{"input": each, "output": "A"} for each in "ab"]},
            {},
            "1: holds several prompts",
        ),
    ],
)
def test_a_row_that_cannot_be_asked_is_named(read, content, keys, error):
    (found,) = read(content, **keys)
    assert found.startswith(error)


@pytest.mark.parametrize("saved_as", ["utf-8", "cp1252"])
def test_the_encoding_of_the_run_applies_only_to_what_is_not_utf_8(read, saved_as):
    assert read("prompt\ncafé\n".encode(saved_as), encoding="cp1252") == [["café"]]


def test_a_file_that_is_edited_meanwhile_is_refused(tmp_path):
    (file := tmp_path / "rows.csv").write_text("prompt\nQ\n")
    reader = PromptReader(str(file), PromptFormat(Data(train="x")))
    reader.require_unchanged()
    file.write_text("prompt\nNew\nQ\n")
    with pytest.raises(BadInput, match="changed while it was read"):
        reader.require_unchanged()
