"""Parses Parquet, a batch of rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.records.lines import Record
from trainer.records.rows import BrokenRow, PaddedRow

UNCONVERTIBLE = OverflowError, ValueError, KeyError, pa.ArrowException


def parquet_records(file: IO[bytes]) -> Iterator[Record]:
    batches = pq.ParquetFile(file).iter_batches(256, use_threads=False)
    rows = (
        PaddedRow(zip(batch.schema.names, values, strict=True))
        for batch in batches
        for values in zip(*map(_values, batch.columns), strict=True)
    )
    return enumerate(rows, 1)


def _values(column: pa.Array) -> list[Any]:
    try:
        return list(column.to_pylist(maps_as_pydicts="strict"))
    except UNCONVERTIBLE:
        return [_value(column, index) for index in range(len(column))]


def _value(column: pa.Array, index: int) -> Any:
    """One that Python can't hold, such as a date past the year 9999, is a mistake only if it is used."""
    try:
        return column[index].as_py(maps_as_pydicts="strict")
    except UNCONVERTIBLE as error:
        return BrokenRow(f"holds a {column.type} that can't be read ({error}); save the column as text")
