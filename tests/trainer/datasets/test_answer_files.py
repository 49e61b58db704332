"""Rows are written back as they were read, with their answers."""

import csv
import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainer.datasets import answer_files
from trainer.datasets.answer_files import format_of_output
from trainer.datasets.prompts import PromptFormat, PromptReader
from trainer.datasets.rows import BrokenRow
from trainer.spec import Data


@pytest.fixture
def answered(tmp_path):
    def write(name, content, suffix, answer="A"):
        if content is not None:
            (tmp_path / name).write_text(content)
        reader = PromptReader(str(tmp_path / name), PromptFormat(Data(train=name)))
        file = format_of_output(output := tmp_path / f"out{suffix}")(reader)
        for row in reader:
            file.admit(row.record)
        file.write(output, (answer for _ in reader))
        return output

    return write


def cells(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.reader(lines))


def lines(*rows):
    return "".join(json.dumps({"prompt": "Q"} | row) + "\n" for row in rows)


def test_cells_stay_text_in_every_format(answered):
    table, row = 'id,prompt\n007,"Two\nlines, é"\n', {"id": "007", "prompt": "Two\nlines, é", "answer": "A"}
    assert cells(answered("in.csv", table, ".csv")) == [list(row), list(row.values())]
    assert json.loads(answered("in.csv", table, ".jsonl").read_text()) == row
    assert pq.read_table(answered("in.csv", table, ".parquet")).to_pylist() == [row]


def test_columns_with_one_name_or_none_are_all_kept(answered):
    written = answered("in.csv", "\ufeffx,x,x,,,,prompt\n1,2,3,4,5,6,Q\n", ".csv")
    assert written.read_text() == "\ufeffx,x,x,,,,prompt,answer\n1,2,3,4,5,6,Q,A\n"


@pytest.mark.parametrize(
    ("own", "added"), [("Answer", "predicted_answer"), ("answer,predicted_answer", "predicted_answer_2")]
)
def test_the_rows_keep_an_answer_of_their_own(answered, own, added):
    names = own.split(",")
    written = answered("in.csv", f"prompt,{own}\nQ{',mine' * len(names)}\n", ".csv")
    assert cells(written) == [["prompt", *names, added], ["Q", *["mine"] * len(names), "A"]]


@pytest.mark.parametrize("text", ["=1+1", " =A1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "\r=1"])
def test_a_formula_stays_text_in_a_name_a_cell_and_an_answer(answered, text):
    written = answered("in.jsonl", lines({text: text}), ".csv", text)
    assert cells(written) == [["prompt", f"'{text}", "answer"], ["Q", f"'{text}", f"'{text}"]]


@pytest.mark.parametrize("text", ["-5", "+1.5e3", "-1,5", "-", "a=b"])
def test_what_is_no_formula_is_left_alone(answered, text):
    assert cells(answered("in.jsonl", lines({}), ".csv", text))[1] == ["Q", text]


def test_json_keeps_its_spelling_and_a_table_has_the_keys_of_all_rows(answered):
    rows = '{"prompt": "Q", "price": 1.10}\n{"prompt": "Q", "tags": [1e3, null], "ok": true}\n'
    assert answered("in.jsonl", rows, ".jsonl").read_text() == rows.replace("}", ', "answer": "A"}')
    assert cells(answered("in.jsonl", rows, ".csv")) == [
        ["prompt", "price", "tags", "ok", "answer"],
        ["Q", "1.10", "", "", "A"],
        ["Q", "", "[1e3, null]", "true", "A"],
    ]


def test_parquet_keeps_its_types(answered, tmp_path):
    columns = {"prompt": ["Q"], "day": [date(2026, 1, 2)], "price": [Decimal("1.10")], "raw": [b"\xff"]}
    columns |= {"small": pa.array([7], pa.int8()), "at": pa.array([1], pa.timestamp("ns", "UTC"))}
    pq.write_table(table := pa.table(columns), tmp_path / "in.parquet")
    assert pq.read_table(answered("in.parquet", None, ".parquet")) == table.append_column("answer", [["A"]])
    assert cells(answered("in.parquet", None, ".csv"))[1][:5] == ["Q", "2026-01-02", "1.10", "/w==", "7"]


@pytest.mark.parametrize("group_rows", [1, 2])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, 1], [None, 1]),
        ([1, 2.5], [1.0, 2.5]),
        ([[], ["a"]], [[], ["a"]]),
        ([1, "a"], ["1", "a"]),
        ([1.5, True], ["1.5", "true"]),
        ([["a"], "bc"], ['["a"]', "bc"]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([{}, {}], ["{}", "{}"]),
    ],
)
def test_a_column_of_json_gets_a_type_that_loses_nothing(answered, monkeypatch, group_rows, values, expected):
    monkeypatch.setattr(answer_files, "GROUP_ROWS", group_rows)
    written = answered("in.jsonl", lines(*({"x": value} for value in values)), ".parquet")
    assert pq.read_table(written)["x"].to_pylist() == expected


def test_a_value_that_no_file_can_hold_is_refused_beforehand(answered):
    with pytest.raises(BrokenRow, match="'note' holds half a character"):
        answered("in.jsonl", lines({"note": ["\ud83d"]}), ".csv")
