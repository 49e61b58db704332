"""Streams the encoded rows into Arrow files, holding one batch of each in memory."""

import hashlib
import marshal
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import pyarrow as pa

from trainer.datasets import split
from trainer.datasets.files import DataFile
from trainer.datasets.kinds import RowKind
from trainer.datasets.reader import ReadRow, RowReader
from trainer.datasets.rows import ANSWER_TOO_LONG, EQUAL_WHEN_CUT, PROMPT_TOO_LONG, BrokenRow, Row
from trainer.datasets.schemas import Example
from trainer.errors import Problem
from trainer.tokenize.encoded import EncodedExample, ExampleEncoder, Job
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.held_out import HeldOutRows
from trainer.tokenize.image_encoder import HASHES, HasImages
from trainer.tokenize.rules import RowRules
from trainer.tokenize.shots import ShotSample
from trainer.tokenize.workers import WorkerPool

BATCH_BYTES = 2**18  # of rows as Python lists, which take far more memory than in Arrow
BATCHES_AT_ONCE = 16  # are written as one, since opening the file reads some of each
PROGRESS_SECONDS = 10


class RowFile:
    """An Arrow file of rows, which is written as they come."""

    def __init__(self, path: Path, kind: RowKind, images: bool) -> None:
        self._kind, self._schema = kind, pa.schema(kind.schema(pa))
        if images:
            self._schema = self._schema.append(pa.field(HASHES, pa.list_(pa.string())))
        self._stream = pa.ipc.new_stream(str(path), self._schema)
        self._batch: list[Row] = []
        self._converted: list[pa.RecordBatch] = []
        self._size = 0
        self.rows = self.tokens = self.longest = 0
        """`longest` is of one sequence. Rows that are stored as JSON have no tokens yet."""
        self.digest = hashlib.sha256()
        self.columns: dict[str, None] = {}
        """The names inside the rows that are stored as JSON."""

    def add(self, row: Row) -> None:
        written = marshal.dumps(row, 2)  # Later versions depend on which objects are shared.
        self.digest.update(written)
        self.columns |= dict.fromkeys(self._kind.packed_columns(row))
        for length in self._kind.lengths(row):
            self.tokens, self.longest = self.tokens + length, max(self.longest, length)
        self._batch.append(row)
        self.rows += 1
        self._size += len(written)
        if self._size > BATCH_BYTES:
            self._convert()
            if len(self._converted) == BATCHES_AT_ONCE:
                self._flush()

    def close(self) -> None:
        self._convert()
        self._flush()
        self._stream.close()

    def _convert(self) -> None:
        self._converted.append(pa.RecordBatch.from_pylist(self._batch, self._schema))
        self._batch, self._size = [], 0

    def _flush(self) -> None:
        self._stream.write_batch(pa.concat_batches(self._converted))
        self._converted = []


class RowWriter:
    """Encodes `data.train` or `data.eval` into the training and held-out files, and gathers its errors."""

    def __init__(
        self, key: str, rules: RowRules, encoder: Encoder, sides: dict[str, RowFile], held_out: HeldOutRows
    ) -> None:
        self._key, self._rules, self._encoder = key, rules, encoder
        self._sides, self._held_out = sides, held_out
        self._examples = ExampleEncoder(key, rules, encoder)
        self._reader = RowReader(rules.recipe.data, rules.recipe.task, key)
        self.counts, self.problems = self._reader.counts, self._reader.problems
        self.trained = [0] * len(rules.recipe.data.sources(key))
        """The training rows of each entry."""
        self.prompts = array("Q")
        """Of the training side. Dropped rows are among them, so `train.max_length` doesn't change them."""
        self.written_prompts = array("Q")
        """The same with the words of `data.prompt`, as another file may hold them."""
        self.split = 0
        """How many texts have become several rows."""
        self.shots = ShotSample(rules.recipe.eval.shots or 0)

    def write(self, files: list[DataFile]) -> None:
        """Reads and writes in this process, in file order. Workers encode the examples in between."""
        reader, reported = self._reader, time.monotonic()
        rows = chain.from_iterable(map(reader.read_ahead, files))
        with closing(WorkerPool(rows, _job, self._examples.encode_in_worker)) as pool:
            for batch, result in pool.batches():
                done = result.examples if result and self._examples.adopt(result) else [None] * len(batch)
                for row, encoded in zip(batch, done, strict=True):
                    if reader.stops_at(row):
                        return
                    if example := reader.admit(row):
                        self._write_example(row, example, encoded)
                if time.monotonic() - reported > PROGRESS_SECONDS:
                    reported = time.monotonic()
                    print(f"data.{self._key}: {self.counts.read:,} rows so far", file=sys.stderr)
        self.counts.unused = reader.unused()
        if not self.problems:
            self.problems += self._problems_of_the_whole()

    def _write_example(
        self, row: ReadRow, example: Example, from_worker: tuple[EncodedExample, list[str]] | None
    ) -> None:
        try:
            encoded, notes = from_worker or (self._examples.encode(example, row.record, row.position), [])
            example.remarks.notes += notes
            self._add(row, example, encoded)
        except BrokenRow as error:
            self._reader.broken(error, row.file, row.line)
        except HasImages:
            raise HasImages(row.file.name, row.line) from None

    def _add(self, read: ReadRow, example: Example, encoded: EncodedExample) -> None:
        counts, (prompt, held_out, rows, cut, dropped) = self.counts, encoded
        if not held_out:
            self.prompts.append(prompt)
            if example.asked is not None:
                self.written_prompts.append(split.prompt_hash(example, as_written=True))
        if dropped:
            counts.dropped[dropped] = counts.dropped.get(dropped, 0) + 1
            counts.first_dropped.setdefault(dropped, f"{read.file.name}:{read.line}")
            return
        for row in rows:
            self._sides["eval" if held_out else "train"].add(row)
        if held_out:
            self._held_out.add(prompt, read.position, example, read.record, len(rows))
        else:
            self.trained[read.file.entry] += len(rows)
            self._rules.note_trained(read.position)
            if not cut:
                self.shots.add(prompt, example)
        if example.remarks.notes or example.remarks.unused:
            self._reader.note(example, read.file, read.line)
        counts.cut += cut
        counts.bad += not example.good
        counts.images += len(rows[0].get(HASHES, ()))
        self.split += len(rows) > 1

    def _problems_of_the_whole(self) -> Iterator[Problem]:
        counts, fraction = self.counts, self._rules.recipe.data.eval_fraction
        yield from self._reader.problems_of_the_whole()
        held_out = counts.read - len(self.prompts)
        if not counts.read:
            return
        if fraction and held_out in (0, counts.read) and sum(counts.dropped.values()) < counts.read:
            yield split.empty_side(counts.read, held_out)
        elif not self._sides[self._key].rows:
            yield self._none_left("row")
        elif fraction and not self._sides["eval"].rows:
            yield self._none_left("held-out row")

    def _none_left(self, what: str) -> Problem:
        dropped, first = self.counts.dropped, self.counts.first_dropped
        reasons = "; ".join(f"{n:,} for {why} (first: {first[why]})" for why, n in dropped.items())
        too_long = {PROMPT_TOO_LONG, ANSWER_TOO_LONG, EQUAL_WHEN_CUT} & dropped.keys()
        fix = "raise train.max_length" if too_long else "mend the rows"
        fix += ", or make the images smaller with images.processor" if self._encoder.image_encoder else ""
        return Problem(f"no {what} is left, all were dropped: {reasons}; {fix}", f"data.{self._key}")


def _job(row: ReadRow) -> Job | None:
    return (row.example, row.record, row.position) if row.example and not row.error else None
