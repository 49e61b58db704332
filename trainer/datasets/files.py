"""Lists the data files at a location, and picks the parser for each file's format."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.datasets import text_records
from trainer.datasets.images import SUFFIXES
from trainer.datasets.json_records import JsonUnwrapper, first_line, json_records, spans_lines
from trainer.datasets.lines import MARKS, IsHeader, Record, Say, TextFile, UnreadableFile, decoded
from trainer.datasets.parquet_records import arrow_records, open_arrow, parquet_records
from trainer.datasets.rows import BrokenRow, Row
from trainer.datasets.table_records import DELIMITERS, UnknownHeader, table_records
from trainer.errors import BadInput, Problem
from trainer.location import HubPath, Location
from trainer.sources import data_files
from trainer.sources.data_files import FORMATS, format_of, leftovers, split_files
from trainer.sources.locations import local_path

KNOWN = f"{', '.join(FORMATS)}, each also as .gz"
OTHER_WORKBOOKS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers")
AS_TEXT = 'To train on it as text, save it as .md, or as JSON Lines with the key "text"'

_MARKDOWN_RULE = re.compile(r"^[ |:]*---[ :-]*\|[ |:-]*$", re.M)
_DAMAGE = gzip.BadGzipFile, EOFError, zlib.error, pa.ArrowException, PermissionError


@dataclass(frozen=True)
class DataFile:
    """A file that holds rows, or one sheet of a workbook."""

    name: str
    """As the user would write it. If a workbook has several sheets, the sheet follows in brackets."""
    path: Path
    format: str
    key: str = "train"
    """`train` or `eval`, for a file that holds both."""
    entry: int = 0
    """The index of the entry that names it."""
    folder: Path | None = None
    """The folder that the entry names, if it names one."""
    encoding: str | None = None
    """Of a text file without a byte-order mark. None is UTF-8."""
    is_document: bool = False
    """Whether it is one of a folder's documents, and so one row however its lines are broken."""
    sheet: str | None = None
    other_sheets: tuple[str, ...] = ()
    """Those that are read with it."""

    def records(
        self, is_header: IsHeader, named: bool = False, say: Say = lambda _: None
    ) -> Iterator[Record]:
        """Yields each record with its line. An error takes the place of its record, or ends the file.

        `named`: `data.columns` is set. `say` is told how a `.txt` is read, and of a part that is passed over.
        """
        try:
            with self._open() as binary:
                yield from self._parse(binary, is_header, named, say)
        except UnreadableFile as error:
            yield error.line, error
        except UnicodeError as error:  # of a codec that refuses the whole stream
            yield 0, UnreadableFile(0, f"can't be read as {self.encoding} ({error}); correct data.encoding")
        except MemoryError:  # as when damage makes a length in the file absurd
            if self.format != ".arrow":
                raise
            yield 0, UnreadableFile(0, "is damaged, or has a batch too large for memory; save it again")
        except _DAMAGE as error:
            suffix = f"{self.format}.gz" if self._zipped else self.format
            yield 0, UnreadableFile(0, f"can't be read as {suffix}: {error}")
        except OSError as error:
            if error.errno:  # the disk or the mount, which a restart may mend
                raise
            yield 0, UnreadableFile(0, f"is damaged: {error}")

    def sizes(self, is_header: IsHeader, named: bool) -> Iterator[tuple[int, int, str | Row | BrokenRow]]:
        """Yields each record after its characters and its line. A line of JSON Lines isn't parsed."""
        if self.path.suffix in (".jsonl", ".ndjson"):
            with self._open() as binary, suppress(UnreadableFile, UnicodeError):
                lines = decoded(binary, self.encoding)
                if not spans_lines(first := first_line(text := TextFile(lines))):
                    numbered = enumerate(chain([first], lines), text.line)
                    yield from ((len(line), number, line) for number, line in numbered if not line.isspace())
                    return
        yield from ((len(repr(record)), line, record) for line, record in self.records(is_header, named))

    def schema(self) -> pa.Schema | None:
        """Returns the columns' types, if the format states them."""
        if self.format not in (".parquet", ".arrow"):
            return None
        with self._open() as binary:
            return pq.read_schema(binary) if self.format == ".parquet" else open_arrow(binary).schema

    def is_from_spreadsheet(self) -> bool:
        """Returns whether it is a workbook, or begins with the byte-order mark that spreadsheets need."""
        with self._open() as binary:
            return self.format == ".xlsx" or binary.read(4).startswith(tuple(MARKS))

    def is_prose(self) -> bool:
        """Returns whether it is plain text, going by its layout alone."""
        if self.format == ".txt":
            with suppress(UnicodeError, *_DAMAGE):  # which `records` reports
                opening = self._opening()
                is_table = text_records.table_delimiter(opening, lambda _: False)
                return not (is_table or text_records.holds_json(opening))
        return self.format in (".txt", ".md")

    def sheets(self) -> tuple[list[str], set[str]]:
        """Returns a workbook's sheets that aren't empty, and the hidden ones."""
        if self.format == ".xlsx":
            from trainer.datasets.workbooks import Workbook  # which alone needs calamine

            with suppress(UnreadableFile, *_DAMAGE), self._open() as binary:  # which `records` reports
                book = Workbook(binary)
                return book.sheets(), book.hidden
        return [], set()

    @property
    def _zipped(self) -> bool:
        return self.name.lower().endswith(".gz") or self.path.suffix.lower() == ".gz"

    def _open(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self._zipped else self.path.open("rb")

    def _opening(self) -> str:
        with self._open() as binary:
            return decoded(binary, self.encoding).read(text_records.OPENING)

    def _parse(self, binary: IO[bytes], is_header: IsHeader, named: bool, say: Say) -> Iterator[Record]:
        if self.format == ".parquet":
            return parquet_records(binary)
        if self.format == ".arrow":
            return arrow_records(binary)
        if self.format == ".xlsx":
            from trainer.datasets.workbooks import Workbook, sheet_records

            book = Workbook(binary)
            sheet = self.sheet or next(iter(book.sheets()), None)
            return sheet_records(book, sheet, self.other_sheets, is_header, named, say) if sheet else iter(())
        text = TextFile(decoded(binary, self.encoding))
        if self.format == ".md":
            return text_records.document_records(text, say)
        if self.format == ".txt":
            return self._parse_txt(text, is_header, named, say)
        if self.format in (".csv", ".tsv"):
            likeliest = "\t" if self.format == ".tsv" else ","
            return table_records(text, likeliest + DELIMITERS, is_header, named)
        return json_records(text, self.format != ".json", JsonUnwrapper(is_header, self.key, say))

    def _parse_txt(self, text: TextFile, is_header: IsHeader, named: bool, say: Say) -> Iterator[Record]:
        opening = self._opening()
        if text_records.holds_json(opening):
            say("read as JSON")
            by_line = text_records.holds_json_lines(opening)
            yield from json_records(text, by_line, JsonUnwrapper(is_header, self.key, say))
        elif delimiter := text_records.table_delimiter(opening, is_header):
            if delimiter == "|" and _MARKDOWN_RULE.search(opening):
                raise UnreadableFile(0, f"holds a Markdown table; save it as CSV. {AS_TEXT}")
            say("read as a table")
            try:
                yield from table_records(text, delimiter, is_header, named)
            except UnknownHeader as error:
                raise UnreadableFile(error.line, f"holds a table, but {error}. {AS_TEXT}") from None
        elif self.is_document:
            yield from text_records.document_records(text, say)
        elif text_records.is_wrapped(opening):
            say("read as one document, since its sentences run on from line to line")
            yield from text_records.document_records(text, say)
        elif text_records.is_one_column(opening, is_header):
            say("read as a table of one column")
            yield from table_records(text, "\t", is_header, named)
        else:
            say("each line is a row; to read it as one document, name it .md")
            yield from text_records.line_records(text)


@dataclass(frozen=True)
class FileListing:
    """The files at a data location: those to read, and those to pass over."""

    files: list[DataFile]
    passed_over: dict[str, str]
    """The other files' names, each with the reason."""


def listing(
    location: str, key: str, entry: int = 0, trained_on: bool = False, encoding: str | None = None
) -> FileListing:
    """Lists the files to read and to pass over. `trained_on` says that `data.train` names this location."""
    path = local_path(location, key)
    if path.is_dir():
        found = _in_folder(DataFile(location.rstrip("/"), path, "", key, entry, path, encoding), trained_on)
    elif known := next((f for f in (format_of(location), format_of(path.name)) if f in FORMATS), None):
        found = FileListing([DataFile(location, path, known, key, entry, encoding=encoding)], {})
    else:
        fix = ".xlsx or CSV" if format_of(location) in OTHER_WORKBOOKS else f"one of {KNOWN}"
        raise BadInput(Problem(f"isn't in a known format; save it as {fix}", file=location))
    files = []
    for part in (_by_sheet(file, trained_on) for file in found.files):
        files += part.files
        found.passed_over.update(part.passed_over)
    return FileListing(files, found.passed_over)


def _in_folder(folder: DataFile, trained_on: bool) -> FileListing:
    path, key = folder.path, folder.key
    # A ConfigMap's folders are links, which `**` alone doesn't enter. Its own files begin with two dots.
    inside = {file.relative_to(path).as_posix() for glob in ("*", "*/**/*") for file in path.glob(glob)}
    names = sorted(n for n in inside if not n.startswith(("..", ".git/")) and (path / n).is_file())
    names = [name for name in names if not name.lower().endswith(SUFFIXES)]  # images are the rows' to name
    reasons = dict.fromkeys(leftovers(path, names, folder.name), "the saved data set doesn't list it")
    reasons |= data_files.not_data(names)
    files = {
        name: replace(folder, name=f"{folder.name}/{name}", path=path / name, format=format_of(name))
        for name in names
        if name not in reasons
    }
    prose = {name for name, file in files.items() if file.is_prose()}
    listed = f"to read it, list it in data.{key}"
    for name in data_files.notes(list(files), prose):
        reasons[name] = f"it is plain text beside files of rows; {listed}"
    for name in data_files.exported(list(files), prose):
        reasons[name] = f"a file of the same name seems to be its export; {listed}"
    candidates = [name for name in files if name not in reasons]
    chosen = split_files(candidates, key, trained_on, prose)
    if not chosen:
        raise BadInput(Problem(f"holds no data files ({KNOWN})", file=folder.name))
    reasons |= dict.fromkeys({*candidates} - {*chosen}, f"its name suggests another split; {listed}")
    on_hub = isinstance(Location.parse(folder.name), HubPath)
    documents = set() if on_hub else data_files.documents(candidates, prose)
    return FileListing(
        [replace(files[name], is_document=name in documents) for name in chosen],
        {f"{folder.name}/{name}": reasons[name] for name in sorted(reasons)},
    )


def _by_sheet(file: DataFile, trained_on: bool) -> FileListing:
    """Lists a workbook's sheets as files, so that each is accounted for and an error names its sheet."""
    sheets, hidden = file.sheets()
    if len(sheets) < 2:
        return FileListing([file], {})
    visible = [sheet for sheet in sheets if sheet not in hidden] or sheets
    chosen = [name[:-1] for name in split_files([f"{sheet}/" for sheet in visible], file.key, trained_on)]
    other_split = f"its name suggests another split; to read it in data.{file.key}, rename it"
    found = FileListing([], {})
    for sheet in sheets:
        name = f"{file.name}[{sheet}]"
        if sheet in chosen:
            others = tuple(other for other in chosen if other != sheet)
            found.files.append(replace(file, name=name, sheet=sheet, other_sheets=others))
        else:
            found.passed_over[name] = (
                other_split if sheet in visible else "it is hidden; to read it, unhide it"
            )
    return found
