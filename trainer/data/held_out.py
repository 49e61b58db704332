"""Gathers the held-out rows as they are read: their prompts, and the sample that the model answers."""

import heapq
from array import array
from collections import Counter
from typing import NamedTuple

from trainer.data.rules import RowRules
from trainer.records.rows import Row
from trainer.records.shapes import Example
from trainer.records.split import hash_of


class Sampled(NamedTuple):
    """A held-out example that the model may be asked. Of two, the one that ranks lower is the greater."""

    priority: int
    row: int
    """The number of its first row among the held-out ones."""
    example: Example
    record: Row


class HeldOutRows:
    """The held-out rows so far. It holds only as many examples as the sample has."""

    def __init__(self, rules: RowRules, sample_size: int) -> None:
        self._rules, self._size = rules, sample_size
        self._heap: list[Sampled] = []
        self._copies: Counter[int] = Counter()
        self.prompts = array("Q")
        """The hash of each row's."""
        self.askable = 0
        """How many examples have an answer that can serve as a reference."""

    def add(self, prompt: int, position: int, example: Example, record: Row, rows: int) -> None:
        if example.good and self._size:
            self.askable += 1
            answer = " ".join(word for turn in example.answer for word in turn["content"].split())
            content = hash_of(prompt.to_bytes(8), answer.encode(errors="replace"))
            self._copies[content] += 1  # Each copy is drawn by itself, or a sample could hold nothing else.
            rank = self._rules.rank(hash_of(content.to_bytes(8), self._copies[content].to_bytes(8)), position)
            push = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
            push(self._heap, Sampled(-rank, len(self.prompts), example, record))
        self.prompts.extend([prompt] * rows)

    def sample(self) -> list[Sampled]:
        """Returns the sample by rank, so that any start of it is a sample too."""
        return sorted(self._heap, reverse=True)
