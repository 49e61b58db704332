"""Parses Parquet and Arrow, a batch of rows at a time."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.datasets.lines import Record
from trainer.datasets.rows import BrokenRow, PaddedRow

BATCH_ROWS = 256
UNCONVERTIBLE = OverflowError, ValueError, KeyError, pa.ArrowException


def parquet_records(file: IO[bytes]) -> Iterator[Record]:
    return _records(pq.ParquetFile(file).iter_batches(BATCH_ROWS, use_threads=False))


def arrow_records(file: IO[bytes]) -> Iterator[Record]:
    reader = open_arrow(file)
    is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    return _records(part for batch in batches for part in _slices(batch))


def open_arrow(file: IO[bytes]) -> Any:
    """Opens Arrow's stream format, which `save_to_disk` writes, or its file format."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


def _slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    batch.validate(full=True)  # Arrow trusts a file's offsets, so damage would end the process.
    return (batch.slice(start, BATCH_ROWS) for start in range(0, batch.num_rows, BATCH_ROWS))


def _records(batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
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
