"""Lists the data files at a location, and picks the parser for each file's format."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from trainer.errors import BadInput, Problem
from trainer.records.images import SUFFIXES
from trainer.records.json_records import first_line, json_records, spans_lines
from trainer.records.lines import Record, TextFile, Unreadable
from trainer.records.parquet_records import parquet_records
from trainer.records.table_records import table_records
from trainer.records.wrappers import Unwrapper
from trainer.sources.data_files import FORMATS, NOT_DATA, format_of, is_data_file, split_files
from trainer.sources.locations import local_path

KNOWN = f"{', '.join(FORMATS)}, each also as .gz"


@dataclass(frozen=True)
class DataFile:
    name: str
    """As the user would write it."""
    path: Path
    format: str
    key: str = "train"
    """`train` or `eval`, for a file that holds both."""
    entry: int = 0
    """The index of the entry that names it."""
    folder: Path | None = None
    """The folder that the entry names, if it names one."""

    def records(
        self,
        is_header: Callable[[list[str]], bool],
        named: bool = False,
        say: Callable[[str], None] = lambda _: None,
    ) -> Iterator[Record]:
        """Yields each record with its line. An error takes the place of its record, or ends the file.

        `named`: `data.columns` is set. `say` is told of a part of the file that is passed over.
        """
        zipped = self.name.lower().endswith(".gz") or self.path.suffix.lower() == ".gz"
        opener: Callable[..., IO[Any]] = gzip.open if zipped else open
        try:
            if self.format == ".parquet":
                with opener(self.path, "rb") as binary:
                    yield from parquet_records(binary)
                return
            with opener(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
                text = TextFile(stream)
                if self.format == ".txt":
                    yield from ((text.line, {"text": line.rstrip("\n")}) for line in text if line.strip())
                elif self.format in (".csv", ".tsv"):
                    yield from table_records(text, "\t" if self.format == ".tsv" else ",", is_header, named)
                else:
                    yield from json_records(text, self.format != ".json", Unwrapper(is_header, self.key, say))
        except Unreadable as error:
            yield error.line, error
        except (gzip.BadGzipFile, EOFError, zlib.error, pa.ArrowException, PermissionError) as error:
            yield 0, Unreadable(0, f"can't be read as {self.format}{'.gz' if zipped else ''}: {error}")
        except OSError as error:
            if error.errno:  # the disk or the mount, which a restart may mend
                raise
            yield 0, Unreadable(0, f"is damaged: {error}")

    def count(self, is_header: Callable[[list[str]], bool], named: bool) -> int:
        """Counts the records, without parsing a file that has one on each line."""
        if self.path.suffix in (".jsonl", ".ndjson"):
            with self.path.open(encoding="utf-8-sig", errors="replace") as lines, suppress(Unreadable):
                if not spans_lines(first := first_line(TextFile(lines))):
                    return bool(first) + sum(not line.isspace() for line in lines)
        return sum(1 for _ in self.records(is_header, named))


@dataclass(frozen=True)
class Listing:
    files: list[DataFile]
    passed_over: dict[str, str]
    """The other files' names, each with the reason."""


def data_files(location: str, key: str) -> list[DataFile]:
    """Returns the files of `data.train` or `data.eval` at one location, in the order of their names."""
    return listing(location, key).files


def listing(
    location: str, key: str, entry: int = 0, trained_on: bool = False, encoding: str | None = None
) -> Listing:
    """Lists the files to read and to pass over. `trained_on` says that `data.train` names this location."""
    path = local_path(location, key)
    if not path.is_dir():
        found = next((f for f in (format_of(location), format_of(path.name)) if f in FORMATS), None)
        if found is None:
            raise BadInput(Problem(f"isn't in a known format; save it as one of {KNOWN}", file=location))
        return Listing([DataFile(location, path, found, key, entry)], {})
    # A ConfigMap's folders are links, which `**` alone doesn't enter. Its own files begin with two dots.
    inside = {file.relative_to(path).as_posix() for glob in ("*", "*/**/*") for file in path.glob(glob)}
    names = sorted(n for n in inside if not n.startswith(("..", ".git/")) and (path / n).is_file())
    readable = [name for name in names if is_data_file(name)]
    chosen = split_files(readable, key, trained_on)
    if not chosen:
        raise BadInput(Problem(f"holds no data files ({KNOWN})", file=location))
    folder = location.rstrip("/")
    names = [name for name in names if not name.lower().endswith(SUFFIXES)]  # images are the rows' to name
    return Listing(
        [DataFile(f"{folder}/{name}", path / name, format_of(name), key, entry, path) for name in chosen],
        {f"{folder}/{name}": _why_passed_over(name, key) for name in sorted({*names} - {*chosen})},
    )


def _why_passed_over(name: str, key: str) -> str:
    if NOT_DATA.search(name):
        return "it is hidden, or describes the data"
    if not is_data_file(name):
        return "it isn't in a known format"
    return f"its name suggests another split; to read it, list it in data.{key}"
