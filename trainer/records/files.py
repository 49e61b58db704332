"""The files at a location, and the records in each."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data_files import FORMATS, format_of, is_data_file, split_files
from trainer.errors import BadInput, Problem
from trainer.records.json_records import json_records
from trainer.records.lines import Record, TextFile, Unreadable
from trainer.records.table_records import table_records
from trainer.sources import local_path

KNOWN = f"{', '.join(FORMATS)}, each also as .gz"


@dataclass(frozen=True)
class DataFile:
    name: str
    """As the user would write it."""
    path: Path
    format: str

    def records(self, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
        """Each record with its line. A mistake takes the place of its record, or ends the file."""
        zipped = self.name.lower().endswith(".gz") or self.path.suffix.lower() == ".gz"
        opener: Callable[..., IO[Any]] = gzip.open if zipped else open
        try:
            if self.format == ".parquet":
                with opener(self.path, "rb") as binary:
                    batches = pq.ParquetFile(binary).iter_batches(256, use_threads=False)
                    yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
                return
            with opener(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
                text = TextFile(stream)
                if self.format == ".txt":
                    yield from ((text.line, {"text": line.rstrip("\n")}) for line in text if line.strip())
                elif self.format in (".csv", ".tsv"):
                    yield from table_records(text, "\t" if self.format == ".tsv" else ",", is_header)
                else:
                    yield from json_records(text, by_line=self.format != ".json")
        except Unreadable as error:
            yield error.line, error
        except (gzip.BadGzipFile, EOFError, zlib.error, pa.ArrowException, PermissionError) as error:
            yield 0, Unreadable(0, f"can't be read as {self.format}{'.gz' * zipped}: {error}")
        except OSError as error:
            if error.errno:  # the disk or the mount, which a restart may mend
                raise
            yield 0, Unreadable(0, f"is damaged: {error}")


def data_files(location: str, key: str) -> list[DataFile]:
    """The files of `data.train` or `data.eval` at one location, in the order of their names."""
    path = local_path(location, key)
    if not path.is_dir():
        found = next((f for f in (format_of(location), format_of(path.name)) if f in FORMATS), None)
        if found is None:
            raise BadInput(Problem(f"isn't in a known format; save it as one of {KNOWN}", file=location))
        return [DataFile(location, path, found)]
    # A ConfigMap's folders are links, which `**` alone doesn't enter.
    inside = {file.relative_to(path).as_posix() for glob in ("*", "*/**/*") for file in path.glob(glob)}
    names = split_files(
        sorted(name for name in inside if is_data_file(name) and (path / name).is_file()), key
    )
    if not names:
        raise BadInput(Problem(f"holds no data files ({KNOWN})", file=location))
    return [DataFile(f"{location.rstrip('/')}/{name}", path / name, format_of(name)) for name in names]
