"""Encodes examples, here or in a worker, with the same outcome."""

from typing import NamedTuple

from trainer.datasets import split
from trainer.datasets.rows import DroppedRow, Row
from trainer.datasets.schemas import Example
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.image_encoder import Size
from trainer.tokenize.rules import RowRules

Job = tuple[Example, Row, int]  # with its record, and its position among the examples that are read


class EncodedExample(NamedTuple):
    """The rows that an example becomes, and the side that they are on."""

    prompt: int
    """Its hash."""
    held_out: bool
    rows: list[Row]
    cut: bool
    dropped: str | None
    """Why there are no rows."""


class EncodedBatch(NamedTuple):
    """A worker's encoded examples, with all else that encoding them has changed there."""

    examples: list[tuple[EncodedExample, list[str]] | None]
    """Each with the notes that were added to it."""
    forms: set[str]
    prompt_lengths: set[int]
    image_sizes: dict[str, Size]


class ExampleEncoder:
    """The encoder of the examples of `data.train` or `data.eval`, by a run's rules."""

    def __init__(self, key: str, rules: RowRules, encoder: Encoder) -> None:
        self._key, self._rules, self._encoder = key, rules, encoder

    def encode(self, example: Example, record: Row, position: int) -> EncodedExample:
        prompt = split.prompt_hash(example)
        held_out = self._key == "eval" or self._rules.is_held_out(prompt, position)
        try:
            rows, cut = self._rules.encode(self._encoder, example, record, held_out)
        except DroppedRow as reason:
            return EncodedExample(prompt, held_out, [], False, str(reason))
        return EncodedExample(prompt, held_out, rows, cut, None)

    def encode_in_worker(self, jobs: list[Job | None]) -> EncodedBatch:
        encoder, images = self._encoder, self._encoder.image_encoder
        encoder.prompt_lengths.clear()
        known = images.count if images else 0
        examples = [self._with_notes(*job) if job else None for job in jobs]
        sizes = images.kept_after(known) if images else {}
        return EncodedBatch(examples, encoder.forms, encoder.prompt_lengths, sizes)

    def adopt(self, batch: EncodedBatch) -> bool:
        """Takes over a worker's changes. Returns False if its examples must be encoded again, in turn."""
        encoder = self._encoder
        if not batch.forms <= encoder.forms or encoder.refuses_mixed_forms:  # Which row is first matters.
            return False
        encoder.prompt_lengths.update(batch.prompt_lengths)
        if encoder.image_encoder:
            encoder.image_encoder.adopt(batch.image_sizes)
        return True

    def _with_notes(self, example: Example, record: Row, position: int) -> tuple[EncodedExample, list[str]]:
        earlier = len(example.remarks.notes)  # The examples of one record may share theirs.
        return self.encode(example, record, position), example.remarks.notes[earlier:]
