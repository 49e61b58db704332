"""A sheet gives the rows of its CSV, and every sheet is accounted for."""

import re

import pytest

pytest.importorskip("python_calamine")

from tests.fixtures.records import read
from tests.fixtures.workbooks import Raw, formatted, workbook
from trainer.datasets import workbooks
from trainer.errors import BadInput

HEADER = "question", "answer"
CELLS = [
    ("007", "007"),
    (12.0, "12"),
    (0.1 + 0.2, "0.3"),
    (1e-7, "0.0000001"),
    (4111111111111111, "4111111111111111"),
    (True, "TRUE"),
    (formatted(7, "000"), "007"),
    (formatted(-1.125, "0.00"), "-1.13"),
    (formatted(0.25, "0%"), "25%"),
    (formatted(45351, "yyyy-mm-dd"), "2024-02-29"),
    (formatted(45351.75, "yyyy-mm-dd hh:mm"), "2024-02-29 18:00:00"),
    (formatted(0.375, "hh:mm"), "09:00:00"),
    (formatted(1.5, "[h]:mm"), "36:00:00"),
    (Raw("", "<f>2*3</f><v>6</v>"), "6"),
    (None, ""),
]


def test_cells_are_text_wherever_the_table_starts(bench):
    rows = [(), (None, "Bakery, week 9"), (), (None, *HEADER), (), *((None, "Q", cell) for cell, _ in CELLS)]
    found = read(bench.file("a.xlsx", workbook(Empty=[(None,)], Rows=rows)))
    assert ([row["answer"] for row in found.rows], found.errors) == ([text for _, text in CELLS], [])


def test_every_sheet_is_read_or_named_with_the_reason(bench):
    sheets = {name: [HEADER, ("Q", name)] for name in ("May", "June", "Old", "Test")}
    name = bench.file("a.xlsx", workbook(hidden=["Old"], About=[("Ask Ada first",)], **sheets))
    found = read(name)
    assert [row["answer"] for row in found.rows] == ["May", "June"]
    assert "aren't recognised (keys found: Ask Ada first)" in found.said.pop("a.xlsx[About]")
    assert "hidden" in found.said.pop("a.xlsx[Old]")
    assert "another split" in found.said.pop("a.xlsx[Test]")
    assert (found.said, found.errors) == ({}, [])
    assert [row["answer"] for row in read(name, "eval", trained_on=True).rows] == ["Test"]


def test_a_workbook_beside_its_export_is_not_read_twice(bench):
    bench.file("set/may.csv", "question,answer\nQ,May\n")
    for month in "may", "june":
        bench.file(f"set/{month}.xlsx", workbook(Rows=[HEADER, ("Q", month.title())]))
    found = read("set")
    assert ([row["answer"] for row in found.rows], list(found.said)) == (["June", "May"], ["set/may.xlsx"])


def test_a_cell_without_a_value_matters_only_if_it_is_used(bench):
    missing, formula = Raw('t="e"', "<v>#N/A</v>"), Raw("", "<f>1+1</f><v/>")
    rows = [(*HEADER, "price"), ("Two\nlines", "A", missing), ("Q", missing), ("Q", formula)]
    with pytest.raises(BadInput) as raised:
        bench.prepare(workbook(Rows=rows), "a.xlsx")
    assert [(problem.line, problem.message.partition(";")[0]) for problem in raised.value.problems] == [
        (3, "'answer' holds #N/A"),
        (4, "'answer' holds a formula that was never calculated"),
    ]


BROKEN = {
    r"a.xlsx\[B\]:5: column D has a value but no name": lambda: workbook(
        A=[HEADER], B={3: HEADER, 5: ("Q", "A", None, "check")}
    ),
    r"a.xlsx\[A\]:1: the column names aren't recognised": lambda: workbook(A=[("q", "a")], B=[("x", "y")]),
    "a.xlsx:0: can't be read as .xlsx": lambda: workbook(A=[HEADER])[:-30],
    "a.xlsx:0: has a password, or is in the old .xls format": lambda: bytes.fromhex("d0cf11e0a1b11ae1"),
    "a.xlsx:900000: the sheet spans more than": lambda: workbook(A={1: HEADER, 900_000: ["x"] * 26}),
    r"a.xlsx:0: unpacks to 2,\d+,\d+ bytes": lambda: workbook(A=[HEADER, ("Q", "a" * 2**21)]),
    r"a.xlsx:0: holds 2,\d+,\d+ characters": lambda: workbook(A=[HEADER, *[("Q", "a" * 2**15)] * 64]),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_or_oversized_workbook_is_refused_with_its_sheet_and_row(bench, monkeypatch, message):
    monkeypatch.setattr(workbooks, "MAX_BYTES", 2**20)
    monkeypatch.setattr(workbooks, "MAX_CELLS", 2**20)
    assert re.match(message, read(bench.file("a.xlsx", BROKEN[message]())).errors[0])
