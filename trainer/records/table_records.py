"""CSV and TSV, as spreadsheets save them. Every cell stays text."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice

from trainer.records.lines import Record, TextFile, Unreadable
from trainer.records.rows import MAX_ROW_CHARACTERS, TOO_LONG, BrokenRow, keys_found

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 20


def table_records(file: TextFile, usual: str, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = iter(file)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        return
    above, delimiter = _find_header(top, usual, is_header)
    size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for text in chain(top[above:], lines):
            size += len(text)
            if size > MAX_ROW_CHARACTERS:
                raise Unreadable(line, f"{TOO_LONG}, or close its quotes")
            yield text

    # A space after each delimiter is the writer's habit if the header has it too, and otherwise the cell's.
    spaced = f"{delimiter} " in top[above]
    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = above + 1
    try:
        for cells in reader:
            if not header:
                header = cells
            elif any(cell.strip() for cell in cells) and [cells[0].lstrip("\ufeff"), *cells[1:]] != header:
                yield line, _record(header, cells, delimiter)
            line, size = above + reader.line_num + 1, 0
    except csv.Error as error:
        fix = 'put the cell in quotes, and write each quote inside it as ""'
        raise Unreadable(line, f"a cell's quotes don't match ({error}); {fix}") from None


def _find_header(top: list[str], usual: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """How many lines lie above the header (a title, `sep=;`), and the delimiter that it uses."""
    for above, line in enumerate(top):
        fitting = [delimiter for delimiter in usual + DELIMITERS if is_header(_cells(line, delimiter))]
        if fitting:
            return above, max(fitting, key=line.count)
    above, names = _likely_header(top, usual)
    fix = "add one, or put these names in data.columns, as in {prompt: NAME, completion: NAME}"
    raise Unreadable(above + 1, f"no header names the columns needed ({keys_found(names)}); {fix}")


def _likely_header(top: list[str], usual: str) -> tuple[int, list[str]]:
    """The first line that fills most of the table's width, as a title doesn't, and the names in it."""
    delimiter = max(usual + DELIMITERS, key=lambda delimiter: sum(delimiter in line for line in top))
    filled = [[cell.strip() for cell in _cells(line, delimiter) if cell.strip()] for line in top]
    width = max(map(len, filled))
    return next(((above, names) for above, names in enumerate(filled) if len(names) > width / 2), (0, []))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _record(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BrokenRow:
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        fix = (
            f"add a {delimiter!r} for each empty cell, or put quotes around a cell that holds a line break"
            if len(cells) < width
            else f"put quotes around a cell that holds {delimiter!r}"
        )
        count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
        return BrokenRow(f"has {count}, but the header has {width}; {fix}")
    record: dict[str, str] = {}
    for name, cell in zip(header, cells, strict=False):
        while name in record:  # kept apart, so that a repeated name is an error only if the column is used
            name += " "
        record[name] = cell
    return record
