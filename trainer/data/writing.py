"""One pass over the files, into an Arrow file. Memory holds one batch, however many rows there are."""

from __future__ import annotations

import hashlib
import json
import sys
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from trainer.data.encoding import PROMPT_TOO_LONG, Encoder
from trainer.errors import Problem, suggest
from trainer.recipe import Recipe
from trainer.records.files import DataFile
from trainer.records.rows import MAX_PROBLEMS, BrokenRow, DroppedRow, Row
from trainer.records.shapes import Example, Shapes

IDS = pa.list_(pa.int32())
SCHEMAS = {
    "sft": pa.schema({"input_ids": IDS, "labels": IDS}),
    "dpo": pa.schema({"prompt_ids": IDS, "chosen_ids": IDS, "rejected_ids": IDS}),
    "grpo": pa.schema({"json": pa.string()}),
}
BATCH_BYTES = 2**21
PROGRESS_SECONDS = 10


@dataclass
class Counts:
    read: int = 0
    cut: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """By reason."""
    first_dropped: dict[str, str] = field(default_factory=dict)
    """For each reason, the file and line of the first such row."""
    files: dict[str, int] = field(default_factory=dict)
    """The rows read from each file."""


class RowWriter:
    """Writes the rows of `data.train` or `data.eval`, and gathers what is wrong with them."""

    def __init__(self, recipe: Recipe, key: str, encoder: Encoder) -> None:
        self._recipe, self._key, self._encoder = recipe, key, encoder
        self._shapes = Shapes(recipe.task, recipe.data.columns)
        self.counts = Counts()
        self.problems: list[Problem] = []
        self.digest = hashlib.sha256()
        self.positions = array("I")
        """Of each row written, its place among the rows read."""
        self.columns: dict[str, None] = {}
        """The names inside the rows that are stored as JSON."""

    def write(self, files: list[DataFile], path: Path) -> None:
        schema = SCHEMAS[self._recipe.task]
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as stream:
            batch: list[Row] = []
            size, reported = 0, time.monotonic()
            for row in self._rows(files):
                written = repr(row).encode()
                self.digest.update(written)
                batch.append(row)
                size += len(written)
                if size > BATCH_BYTES:
                    stream.write_batch(pa.RecordBatch.from_pylist(batch, schema))
                    batch, size = [], 0
                    if time.monotonic() - reported > PROGRESS_SECONDS:
                        reported = time.monotonic()
                        print(f"data.{self._key}: {self.counts.read:,} rows so far", file=sys.stderr)
            stream.write_batch(pa.RecordBatch.from_pylist(batch, schema))
        if not self.problems:
            self.problems += self._problems_of_the_whole()

    def _rows(self, files: list[DataFile]) -> Iterator[Row]:
        counts = self.counts
        limit = self._recipe.data.max_rows if self._key == "train" else None
        for file in files:
            counts.files.setdefault(file.name, 0)
            for line, record, example in self._examples(file):
                counts.read += 1
                counts.files[file.name] += 1
                try:
                    row, cut = self._encoder.encode(example, record)
                except BrokenRow as error:
                    self._note(error, file, line)
                except DroppedRow as reason:
                    counts.dropped[str(reason)] = counts.dropped.get(str(reason), 0) + 1
                    counts.first_dropped.setdefault(str(reason), f"{file.name}:{line}")
                else:
                    counts.cut += cut
                    self.positions.append(counts.read)
                    if "json" in row:
                        self.columns |= dict.fromkeys(json.loads(row["json"]))
                    yield row
                if counts.read == limit:
                    return

    def _examples(self, file: DataFile) -> Iterator[tuple[int, Row, Example]]:
        first_lines: dict[str | None, int] = {}  # by the column that held the prompt
        for line, record in file.records(self._shapes.is_header):
            if len(self.problems) > MAX_PROBLEMS:
                return
            try:
                if isinstance(record, BrokenRow):
                    raise record
                for example in self._shapes.examples(record):
                    first_lines.setdefault(example.prompt_column, line)
                    yield line, record, example
            except BrokenRow as error:
                self._note(error, file, line)
            if (
                "input" in first_lines and "instruction" in first_lines
            ):  # an input is a prompt only on its own
                lost = BrokenRow(
                    f"has input but no instruction, unlike line {first_lines['instruction']}; add it"
                )
                self._note(lost, file, first_lines.pop("input"))

    def _note(self, error: BrokenRow, file: DataFile, line: int) -> None:
        self.problems.append(Problem(str(error), file=file.name, line=line or None))
        if len(self.problems) == MAX_PROBLEMS:
            self.problems.append(
                Problem(f"stopped reading after {MAX_PROBLEMS} broken rows", f"data.{self._key}")
            )

    def _problems_of_the_whole(self) -> Iterator[Problem]:
        counts = self.counts
        if not counts.read:
            yield from (Problem("holds no rows", file=name) for name in counts.files)
            return
        if not self.positions:
            reasons = "; ".join(
                f"{n:,} for {why} (first: {counts.first_dropped[why]})" for why, n in counts.dropped.items()
            )
            fix = "raise train.max_length" if PROMPT_TOO_LONG in counts.dropped else "mend the rows"
            yield Problem(f"no row is left, all were dropped: {reasons}; {fix}", f"data.{self._key}")
        if self._key == "train":
            for part, name in self._shapes.never_seen().items():
                yield Problem(
                    f"no row has '{name}'; {suggest(name, self._shapes.seen)}", f"data.columns.{part}"
                )
