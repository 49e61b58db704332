"""Parses the sheets of an `.xlsx` file, each by the rules for the CSV that it would be saved as."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import IO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from python_calamine import CalamineError, CalamineWorkbook, CellError

from trainer.datasets.lines import IsHeader, Record, Say, UnreadableFile
from trainer.datasets.rows import BrokenRow
from trainer.datasets.table_records import UnknownHeader, table_records

# calamine holds a sheet in memory, as a full grid with a copy of each text, and aborts if it can't.
MAX_BYTES = 2**30
MAX_CELLS = 2**25
MAX_COMPRESSION = 250
SAVE_AS_CSV = "save the sheet as CSV"

_COMPOUND_FILE = bytes.fromhex("d0cf11e0")
_BUILT_IN_FORMATS = {"1": "0", "2": "0.00", "9": "0%", "10": "0.00%"}
_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")
_DAMAGE = (
    *(CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError),
    *(ArithmeticError, EOFError, LookupError, RuntimeError, ValueError),
)


class ErrorValue(str):
    """A spreadsheet's cell that holds an error, such as `#N/A`."""


UNCALCULATED = ErrorValue("a formula that was never calculated")


class Workbook:
    """An `.xlsx` file. calamine reads the values; their bounds and number formats come from the XML."""

    def __init__(self, file: IO[bytes]) -> None:
        self._content = file.read(MAX_BYTES + 1)
        if self._content.startswith(_COMPOUND_FILE):
            cause = "has a password, or is in the old .xls format"
            raise UnreadableFile(0, f"{cause}; save it as .xlsx without a password, or as CSV")
        with _translate_errors():
            self._archive = zipfile.ZipFile(io.BytesIO(self._content))
            size = sum(part.file_size for part in self._archive.infolist())
            if size > min(MAX_BYTES, max(2**24, MAX_COMPRESSION * len(self._content))):
                raise UnreadableFile(0, f"unpacks to {size:,} bytes, which is too much; {SAVE_AS_CSV}")
            self._parts = {name.lower(): name for name in self._archive.namelist()}
            links = self._elements("xl/_rels/workbook.xml.rels", "Relationship")
            targets = {link.attrib["Id"]: PurePosixPath(link.attrib["Target"]) for link in links}
            self._sheets, self.hidden = dict[str, str](), set[str]()
            for sheet in self._elements("xl/workbook.xml", "sheet"):
                link = next((value for key, value in sheet.items() if key.endswith("}id")), "")
                if link and targets[link].parent.name not in ("chartsheets", "dialogsheets"):
                    self._sheets[sheet.attrib["name"]] = str("/xl" / targets[link]).lower()[1:]
                if sheet.get("state", "visible") != "visible":
                    self.hidden.add(sheet.attrib["name"])

    def sheets(self) -> list[str]:
        """Returns the names of the sheets that aren't empty."""
        with _translate_errors():
            return [name for name in self._sheets if next(self._cells(name), None)]

    def rows(self, name: str) -> Iterator[list[str]]:
        """Yields the rows from row 1, each from column A."""
        with _translate_errors():
            last, formats = self._survey(name)
            with CalamineWorkbook.from_filelike(io.BytesIO(self._content)) as book:
                sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            if not sheet.start:
                return
            margin: list[object] = [""] * sheet.start[1]
            rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
            for row, values in enumerate(rows, 1):
                cells = [*margin, *values, *[""] * (last + 1 - len(margin) - len(values))]
                yield [_text(value, formats.get((row, column))) for column, value in enumerate(cells)]

    def _survey(self, name: str) -> tuple[int, dict[tuple[int, int], str]]:
        """Refuses a sheet that memory can't hold. Returns its last column, and the formats that matter."""
        formats, height, last, characters = {}, 0, 0, 0
        for row, column, cell in self._cells(name):
            kind, value = cell.get("t", "n"), cell.findtext(f"{cell.tag[:-1]}v")
            height, last = max(height, row), max(last, column)
            if height * (last + 1) > MAX_CELLS:
                cause = f"the sheet spans more than {MAX_CELLS:,} cells"
                raise UnreadableFile(row, f"{cause}; delete the cells far from the table, or {SAVE_AS_CSV}")
            if kind == "s" and value:
                characters += self._string_lengths[int(value)]
            elif kind == "n" and (code := self._formats.get(cell.get("s", "0")) if value else UNCALCULATED):
                formats[row, column] = code
        if characters > MAX_BYTES:
            raise UnreadableFile(0, f"holds {characters:,} characters, which is too much; {SAVE_AS_CSV}")
        return last, formats

    def _cells(self, name: str) -> Iterator[tuple[int, int, Element]]:
        """Yields the cells that have a value or a formula, with the row from 1 and the column from 0."""
        number = 0
        for row in self._elements(self._sheets[name], "row"):
            number, column = int(row.get("r", number + 1)), -1
            for cell in row:
                place = cell.get("r", "")
                letters = place.rstrip("0123456789")
                column = _column_index(letters) if letters else column + 1
                if any(part.text or len(part) or part.tag.endswith("}f") for part in cell):
                    yield int(place[len(letters) :] or number), column, cell

    @cached_property
    def _string_lengths(self) -> list[int]:
        return [sum(map(len, text.itertext())) for text in self._elements("xl/sharedstrings.xml", "si")]

    @cached_property
    def _formats(self) -> dict[str, str]:
        """The number formats that set a number's digits, by the index of their style."""
        if "xl/styles.xml" not in self._parts:
            return {}
        custom = (each for group in self._elements("xl/styles.xml", "numFmts") for each in group)
        codes = _BUILT_IN_FORMATS | {each.attrib["numFmtId"]: each.attrib["formatCode"] for each in custom}
        styles = (style for group in self._elements("xl/styles.xml", "cellXfs") for style in group)
        found = (codes.get(style.get("numFmtId", ""), "") for style in styles)
        return {str(index): code for index, code in enumerate(found) if _DIGITS.fullmatch(code)}

    def _elements(self, part: str, tag: str) -> Iterator[Element]:
        with self._archive.open(self._parts[part]) as stream:
            for _, element in ElementTree.iterparse(stream):
                if element.tag.rpartition("}")[2] == tag:
                    yield element
                    element.clear()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UnreadableFile(
            0, f"can't be read as .xlsx ({error}); save it again, or {SAVE_AS_CSV}"
        ) from None


@cache
def _column_index(letters: str) -> int:
    return sum((int(letter, 36) - 9) * 26**place for place, letter in enumerate(reversed(letters))) - 1


def column_letters(index: int) -> str:
    return (column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _text(value: object, number_format: str | None) -> str:
    if number_format is UNCALCULATED:
        return UNCALCULATED
    match value:
        case str():
            return value.replace("\r\n", "\n")
        case bool():
            return "TRUE" if value else "FALSE"
        case int() | float():
            return _number(value, number_format)
        case CellError():
            return ErrorValue(value.value)
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' if value < timedelta() else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)  # a date or a time, in ISO 8601


def _number(value: float, number_format: str | None) -> str:
    """A spreadsheet shows 15 digits, so 0.1 + 0.2 is 0.3."""
    number = Decimal(int(value) if value % 1 == 0 and abs(value) <= 2**53 else f"{value:.15g}")
    if not (digits := _DIGITS.fullmatch(number_format or "")):
        return f"{number:f}"
    zeros, decimals, percent = digits.groups("")
    with localcontext(rounding=ROUND_HALF_UP):
        text = f"{abs(number) * (100 if percent else 1):.{len(decimals)}f}"
    whole, point, fraction = text.partition(".")
    return f"{'-' if number < 0 else ''}{whole.zfill(len(zeros))}{point}{fraction}{percent}"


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
    except UnreadableFile as error:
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
