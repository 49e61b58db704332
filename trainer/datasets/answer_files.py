"""Writes rows with their answers as CSV, JSON Lines or Parquet, and keeps their columns as they were."""

import base64
import csv
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.datasets.json_records import SpeltNumber
from trainer.datasets.prompts import PromptReader
from trainer.datasets.rows import BrokenRow, Row, column_name
from trainer.errors import BadInput, Problem

ANSWER, OTHER_ANSWER = "answer", "predicted_answer"
FORMULA = re.compile(r"[\t\r]|\s*=|[-+@].", re.S)
NUMBER = re.compile(r"[-+](\d[\d.,]*|\.\d+)([eE][-+]?\d+)?%?")
GROUP_ROWS = 1024  # of a Parquet file, which are in memory together
UNTYPABLE = pa.ArrowException, OverflowError, TypeError


class AnswerFile(ABC):
    """A file format for answered rows. It is shown every record first, so that writing can't fail on one."""

    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader
        self._columns: dict[str, None] = {}

    @property
    def answer_column(self) -> str:
        """`answer`, unless the rows have such a column of their own."""
        return self.free_column(())

    def free_column(self, suffixes: Sequence[str]) -> str:
        """Returns a name for the answer that no column has, alone or with one of the suffixes."""
        taken = set(map(column_name, self._columns))
        names = chain([ANSWER, OTHER_ANSWER], (f"{OTHER_ANSWER}_{number}" for number in count(2)))
        return next(name for name in names if taken.isdisjoint(name + end for end in ("", *suffixes)))

    def admit(self, record: Row) -> None:
        """Notes the record's columns. Raises BrokenRow for a value that can't be written."""
        self._columns.update(dict.fromkeys(record))
        for key, value in record.items():
            if isinstance(value, BrokenRow):
                raise BrokenRow(f"{key[:100]!r} {value}")
            try:
                (key + as_cell(value)).encode()
            except UnicodeEncodeError as error:
                half = error.object[error.start]
                raise BrokenRow(f"{key[:100]!a} holds half a character, {half!a}; remove it") from None

    def write(self, path: Path, answers: Iterable[str]) -> None:
        """Takes one answer for each of the reader's rows, in their order."""
        column, rows = self.answer_column, zip(self._reader, answers, strict=True)
        self._write(path, [*self._columns, column], (row.record | {column: answer} for row, answer in rows))

    @abstractmethod
    def _write(self, path: Path, columns: list[str], rows: Iterator[Row]) -> None: ...


class JsonLinesFile(AnswerFile):
    """JSON Lines, in which numbers keep their spelling."""

    def _write(self, path: Path, columns: list[str], rows: Iterator[Row]) -> None:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{as_json(row)}\n" for row in rows)


class CsvFile(AnswerFile):
    """CSV, in which an apostrophe goes before any text that a spreadsheet would run as a formula."""

    def _write(self, path: Path, columns: list[str], rows: Iterator[Row]) -> None:
        marked = any(file.is_from_spreadsheet() for file in self._reader.files)
        # The reader keeps a repeated name apart by spaces.
        header = [name.rstrip(" ") if name.rstrip(" ") in self._columns else name for name in columns]
        with path.open("w", encoding="utf-8-sig" if marked else "utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(_inert, header))
            writer.writerows([_inert(as_cell(row.get(name))) for name in columns] for row in rows)


class ParquetFile(AnswerFile):
    """Parquet, with the input's own types. A column whose values have no one type is written as text."""

    def _write(self, path: Path, columns: list[str], rows: Iterator[Row]) -> None:
        types = self._types()
        schema = pa.schema([(name, types.get(name, pa.string())) for name in columns])
        with pq.ParquetWriter(path, schema) as writer:
            for group in _groups(rows):
                arrays = [_array([row.get(name) for row in group], types.get(name)) for name in columns]
                writer.write_batch(pa.record_batch(arrays, schema=schema))

    def _types(self) -> dict[str, pa.DataType]:
        """Returns the type of each column whose values all fit one."""
        stated = {field.name: field.type for file in self._reader.files for field in file.schema() or ()}
        types = dict.fromkeys(self._columns, pa.null()) | stated
        for name, values in self._values(types):
            try:
                if name not in stated:
                    both = [pa.schema([(name, each)]) for each in (types[name], pa.array(values).type)]
                    types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except UNTYPABLE:
                del types[name]
        for name, values in self._values(types):  # A later row's type may be one that loses an earlier value.
            try:
                pq.write_table(
                    pa.table({name: (array := pa.array(values, types[name]))}), pa.MockOutputStream()
                )
                if name not in stated and _booleans(array.to_pylist()) != _booleans(values):
                    del types[name]  # Beside a fraction, Arrow takes true for 1.
            except UNTYPABLE:
                del types[name]
        return types

    def _values(self, names: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
        for group in _groups(row.record for row in self._reader):
            yield from ((name, [record.get(name) for record in group]) for name in list(names))


FORMATS: dict[str, type[AnswerFile]] = {".csv": CsvFile, ".jsonl": JsonLinesFile, ".parquet": ParquetFile}


def format_of_output(path: Path) -> type[AnswerFile]:
    if path.suffix.lower() not in FORMATS:
        message = f"isn't in a format for answers; end its name in one of {', '.join(FORMATS)}"
        raise BadInput(Problem(message, file=str(path)))
    return FORMATS[path.suffix.lower()]


def as_cell(value: Any) -> str:
    """Returns a value as a table's text: bytes in base64, a date as it prints, and the rest as JSON."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dict | list | int | float):
        return as_json(value)
    return "" if value is None else str(value)


def as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, SpeltNumber):
        return value.spelling
    if isinstance(value, Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=as_cell)


def _inert(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


def _booleans(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_booleans, value.values() if isinstance(value, dict) else value))
    return int(isinstance(value, bool))


def _groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while group := list(islice(rows, GROUP_ROWS)):
        yield group


def _array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind is None:
        return pa.array([None if value is None else as_cell(value) for value in values], pa.string())
    return pa.array(values, kind)
