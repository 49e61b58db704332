"""Parses CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from trainer.datasets.lines import IsHeader, Record, UnreadableFile
from trainer.datasets.rows import MAX_ROW_CHARACTERS, TOO_LONG, BrokenRow, column_name, counted, keys_found

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 20
LONGEST_NAME = 100
NAME_THEM = "in data.columns, as in {prompt: NAME, completion: NAME}"
QUOTE_IT = 'put the cell in quotes, and write each quote inside it as ""'


class UnknownHeader(UnreadableFile):
    """The error for a table in which no line has the names of a row's columns."""

    def __init__(self, line: int, names: list[str]) -> None:
        self.cause = f"the column names aren't recognised ({keys_found(names)})"
        super().__init__(line, f"{self.cause}; put them {NAME_THEM}, or add a header line if there is none")


def table_records(
    file: Iterable[str],
    delimiters: str,
    is_header: IsHeader,
    named: bool = False,
    misfit: Callable[[list[str], int, str], BrokenRow | None] | None = None,
) -> Iterator[Record]:
    """Yields the records. `named` says that the user named the columns, which settles the header.

    The likeliest of `delimiters` comes first. `misfit` gives the error for a row of another width.
    """
    misfit = misfit or _misfit
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = iter(file)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in top):
        if not any(line.strip() for line in lines):
            return
        fix = "remove the empty lines above it"
        raise UnreadableFile(0, f"has no header within its first {HEADER_WITHIN_LINES} lines; {fix}")
    above, delimiter = _find_header(top, delimiters, is_header, named)
    line, size, taken = above + 1, 0, list[str]()

    def measured() -> Iterator[str]:
        nonlocal size
        for text in chain(top[above:], lines):
            size += len(text)
            if size > MAX_ROW_CHARACTERS:
                raise UnreadableFile(line, f"{TOO_LONG}, or close its quotes")
            taken.append(text)
            yield text

    # A space after each delimiter is the writer's habit if the header has it too, and otherwise the cell's.
    spaced = f"{delimiter} " in top[above]
    reader = csv.reader(measured(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        header = next(reader)
        names, width = _names(header), max(index for index, name in enumerate(header, 1) if name.strip())
        # A repeated name is kept apart, so that it is an error only if the column is used.
        keys = _distinct(header)
        while True:
            line, size = above + reader.line_num + 1, 0
            taken.clear()
            if (cells := next(reader, None)) is None:
                return
            if not "".join(cells).strip() or [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
                continue
            if len(names) > 1 and len(cells[0]) < LONGEST_NAME:
                if (found := _names(cells)) == names:
                    continue
                if is_header(found) and (len({*found} & {*names}) > 1 or names_a_pair(found, is_header)):
                    fix = "give each table a file of its own"
                    raise UnreadableFile(line, f"looks like a second header ({keys_found(found)}); {fix}")
            if len(taken) > 1 and _swallows_rows(taken, cells, delimiter):
                cause = f"a quote makes one row of {len(taken)} lines that each look like a row"
                yield line, BrokenRow(f"{cause}; {QUOTE_IT}, or save the file as JSON Lines")
            else:
                yield line, misfit(cells, width, delimiter) or dict(zip(keys, cells, strict=False))
    except csv.Error as error:
        raise UnreadableFile(line, f"a cell's quotes don't match ({error}); {QUOTE_IT}") from None


def _distinct(header: list[str]) -> list[str]:
    """Adds spaces to each name that is taken."""
    keys: dict[str, str] = {}
    latest: dict[str, str] = {}
    for name in header:
        key = latest.get(name, name)
        while key in keys:
            key += " "
        keys[key], latest[name] = name, key
    return list(keys)


def _find_header(top: list[str], delimiters: str, is_header: IsHeader, settled: bool) -> tuple[int, str]:
    """Returns how many lines lie above the header (a title, `sep=;`), and the delimiter that it uses."""
    for above, line in enumerate(top):
        if fitting := [each for each in delimiters if is_header(_cells(line, each))]:
            delimiter = max(fitting, key=line.count)
            names = _cells(line, delimiter)
            set_apart = not _cells(top[above - 1], delimiter) and names_a_pair(_names(names), is_header)
            rival, others = _first_full_line(top[: above + 1], delimiter)
            if settled or rival == above or set_apart:
                return above, delimiter
            doubt = f"may be the header ({keys_found(others)}), and so may line {above + 1}"
            raise UnreadableFile(rival + 1, f"{doubt}; put the right names {NAME_THEM}")
    delimiter = max(delimiters, key=lambda delimiter: sum(delimiter in line for line in top))
    above, names = _first_full_line(top, delimiter)
    raise UnknownHeader(above + 1, names)


def _first_full_line(lines: list[str], delimiter: str) -> tuple[int, list[str]]:
    """Returns the first line that fills most of the table's width, as no title does, and its cells."""
    filled = [[] if line.startswith(("# ", "sep=")) else _cells(line, delimiter) for line in lines]
    width = max(map(len, filled))
    for at, cells in enumerate(filled):
        if len(cells) > width / 2:
            return at, cells
    return len(lines) - 1, []


def _cells(line: str, delimiter: str) -> list[str]:
    """Returns the cells that aren't empty."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _names(cells: list[str]) -> list[str]:
    return [column_name(cell[:LONGEST_NAME]) for cell in cells if cell.strip()]


def names_a_pair(names: list[str], is_header: IsHeader) -> bool:
    """One cell with a usual name, such as `text`, may well be a value."""
    return is_header(names) and not any(is_header([name]) for name in names)


def _swallows_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Much TSV has no quoting, so a quote there may be text. In CSV, only a lone one is in doubt."""
    stray = delimiter == "\t" or any(
        "\n" in cell and (cell.startswith((delimiter, "\n")) or cell.endswith((delimiter, "\n")))
        for cell in cells
    )
    filled = [line for line in lines if line.strip()]
    return (
        stray
        and len(cells) > 1
        and all(line.count(delimiter) == len(cells) - 1 and not line.startswith(delimiter) for line in filled)
    )


def _misfit(cells: list[str], width: int, delimiter: str) -> BrokenRow | None:
    if len(cells) < width:
        fix = f"add a {delimiter!r} for each empty cell, or put quotes around a cell that holds a line break"
    elif "".join(cells[width:]).strip():
        fix = f"put quotes around a cell that holds {delimiter!r}"
    else:
        return None
    return BrokenRow(f"has {counted(len(cells), 'cell')}, but the header has {width}; {fix}")
