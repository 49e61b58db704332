"""Parses a workbook's sheet, by the rules for the CSV that it would be saved as."""

from collections.abc import Iterator, Sequence

from trainer.datasets.lines import IsHeader, Record, Say, Unreadable
from trainer.datasets.rows import BrokenRow
from trainer.datasets.table_records import UnknownHeader, table_records
from trainer.datasets.workbooks import UNCALCULATED, ErrorValue, Workbook, column_letters


def sheet_records(
    book: Workbook, sheet: str, others: Sequence[str], is_header: IsHeader, named: bool, say: Say
) -> Iterator[Record]:
    """Yields the records. A sheet of notes or totals is passed over if one of the `others` has rows."""
    try:
        yield from _records(book, sheet, is_header, named)
    except UnknownHeader as error:
        if not any(_has_rows(book, other, is_header, named) for other in others):
            raise
        say(f"passed over, as {error.cause}; to read it, give it the header of the other sheets")


def _has_rows(book: Workbook, sheet: str, is_header: IsHeader, named: bool) -> bool:
    try:
        return any(_records(book, sheet, is_header, named))
    except Unreadable as error:
        return not isinstance(error, UnknownHeader)


def _records(book: Workbook, sheet: str, is_header: IsHeader, named: bool) -> Iterator[Record]:
    errors: dict[int, set[str]] = {}  # by row

    def lines() -> Iterator[str]:
        """Each row is one item, whatever line breaks its cells have, so the lines' numbers are the rows'."""
        for row, cells in enumerate(book.rows(sheet), 1):
            if found := {cell for cell in cells if isinstance(cell, ErrorValue)}:
                errors[row] = {*found}
            yield ",".join('"' + cell.replace('"', '""') + '"' for cell in cells) if any(cells) else ""

    for row, record in table_records(lines(), ",", is_header, named, _misfit):
        if (found := errors.pop(row, None)) and isinstance(record, dict):
            record = {key: _broken(cell) if cell in found else cell for key, cell in record.items()}
        yield row, record


def _broken(cell: str) -> BrokenRow:
    """It is a mistake only if its column is used."""
    fix = (
        "open the file in a spreadsheet program, and save it" if cell == UNCALCULATED else "correct the cell"
    )
    return BrokenRow(f"holds {cell}; {fix}")


def _misfit(cells: list[str], width: int, _delimiter: str) -> BrokenRow | None:
    for column in range(width, len(cells)):
        if cells[column].strip():
            return BrokenRow(f"column {column_letters(column)} has a value but no name; name it, or clear it")
    return None
