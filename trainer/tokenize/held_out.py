"""Gathers the held-out rows as they are read: their prompts, and the sample that the model answers."""

import hashlib
import heapq
from array import array
from collections import Counter
from typing import NamedTuple

import numpy as np

from trainer.datasets.rows import Row
from trainer.datasets.schemas import Example
from trainer.datasets.split import hash_of, prompt_hash
from trainer.tokenize.rules import RowRules
from trainer.tokenize.selection import Hashes, Mask, among


class SampledExample(NamedTuple):
    """A held-out example that the model may be asked. Of two, the one that ranks lower is the greater."""

    priority: int
    row: int
    """The number of its first row among the held-out ones."""
    example: Example
    record: Row


class HeldOutRows:
    """Collects the held-out rows' hashes as they are read, and a sample of bounded size to ask."""

    def __init__(self, rules: RowRules, sample_size: int) -> None:
        self._rules, self._size = rules, sample_size
        self._heap: list[SampledExample] = []
        self._copies: Counter[int] = Counter()
        self._prompts, self._written, self._contents = array("Q"), array("Q"), array("Q")
        self.trained = rules.earlier.trained
        """The prompts that are known to be trained on, sorted."""
        self.askable = 0
        """How many examples have an answer that can serve as a reference."""

    def add(self, prompt: int, position: int, example: Example, record: Row, rows: int) -> None:
        written = prompt if example.asked is None else prompt_hash(example, as_written=True)
        answer = " ".join(word for turn in example.answer for word in turn["content"].split())
        content = hash_of(prompt.to_bytes(8), answer.encode(errors="replace"))
        if example.good and self._size:
            self.askable += 1
            self._copies[content] += 1  # Each copy is drawn by itself, or a sample could hold nothing else.
            draw = hash_of(content.to_bytes(8), self._copies[content].to_bytes(8))
            seen = len(self.trained) and among(np.array([prompt, written], np.uint64), self.trained).any()
            rank = self._rules.rank(draw, position, bool(seen))
            push = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
            push(self._heap, SampledExample(-rank, len(self._prompts), example, record))
        for column, value in (self._prompts, prompt), (self._written, written), (self._contents, content):
            column.extend([value] * rows)

    @property
    def prompts(self) -> Hashes:
        """The hash of each row's."""
        return np.array(self._prompts, np.uint64)

    def among(self, known: Hashes) -> Mask:
        """Tells for each row whether its prompt is known, with or without the words of `data.prompt`."""
        return among(self.prompts, known) | among(np.array(self._written, np.uint64), known)

    def prompts_of(self, rows: Mask) -> Hashes:
        """Returns the hashes by which these rows' prompts may be known."""
        return np.union1d(self.prompts[rows], np.array(self._written, np.uint64)[rows])

    def fingerprint(self, rows: Mask) -> str:
        """Hashes these rows' prompts and answers, in any order and for any tokenizer."""
        contents = np.sort(np.array(self._contents, "<u8")[rows])
        return hashlib.sha256(contents.tobytes() + self._rules.recipe.data.train_on.encode()).hexdigest()[:16]

    def sample(self) -> list[SampledExample]:
        """Returns the sample by rank, so that any start of it is a sample too."""
        return sorted(self._heap, reverse=True)
