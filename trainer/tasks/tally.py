"""Keeps a held-out measure row by row, so that its change can be told from noise."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from trainer.distributed import ranks

# So many rows get a micro-batch each. The rest are tallied a batch at a time, which costs nothing.
ROWS_ONE_BY_ONE = 100
RowSum = tuple[int, float, float]  # the number of its first row, its sum of the measure, and its weight


class Tally:
    """One evaluation's held-out measure, summed row by row. No hardware changes which rows share a sum."""

    def __init__(self) -> None:
        self.one_by_one = False
        self._numbers: dict[int, int] = {}
        self._sums: list[RowSum] = []

    def begin_batch(self, start: int, rows: Sequence[Any]) -> None:
        self.one_by_one = start < ROWS_ONE_BY_ONE
        self._numbers = {id(row): start + n if self.one_by_one else start for n, row in enumerate(rows)}

    def add(self, row: Any, total: float, weight: float) -> None:
        """Adds to the sum that one of the batch's rows belongs to."""
        if weight:
            self._sums.append((self._numbers[id(row)], total, weight))

    def gathered(self) -> list[RowSum]:
        """Returns the sums over all ranks, in the rows' order. Every rank must call this."""
        sums: dict[int, RowSum] = {}
        for number, total, weight in sorted(chain(*ranks.gather(self._sums))):
            _, so_far, weighed = sums.get(number, (number, 0.0, 0.0))
            sums[number] = number, so_far + total, weighed + weight
        return list(sums.values())
