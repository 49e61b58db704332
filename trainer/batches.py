"""Which rows each step takes, and how they are dealt to the ranks.

The first depends on the data and the `train` block alone. The second depends on the hardware, and can't
change the result, because each micro-batch is weighted by its share of the whole step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from trainer.recipe import Train

T = TypeVar("T")


@dataclass(frozen=True)
class RowOrder:
    rows: int
    train: Train

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.train.global_batch_size)

    @property
    def steps(self) -> int:
        return self.train.max_steps or max(1, math.ceil(round(self.train.epochs * self.steps_per_epoch, 6)))

    def after(self, done: int) -> Iterator[list[int]]:
        """The row numbers of each step that is left. An epoch's last step may be short."""
        size, order = self.train.global_batch_size, None
        for step in range(done, self.steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if order is None or position == 0:
                order = np.arange(self.rows)
                if self.train.shuffle:  # RandomState's stream is the same in every version of NumPy
                    np.random.RandomState([self.train.seed, epoch]).shuffle(order)
            yield order[position * size : (position + 1) * size].tolist()


@dataclass(frozen=True)
class Hand(Generic[T]):
    """The rows that one rank takes at a time."""

    rows: list[T]
    filler: bool  # another rank's row, computed only to keep in step with the others, and given no weight


def deal(
    rows: Sequence[T], length: Callable[[T], int], capacity: Callable[[int], int], rank: int, ranks: int
) -> Iterator[Hand[T]]:
    """One rank's hands. In each round all ranks hold equally many rows, as TRL's collectives require.

    Rows of like length go together. `capacity` says how many rows of a length a device takes.
    """
    left = sorted(rows, key=length, reverse=True)
    while left:
        count = max(1, min(capacity(length(left[0])), len(left) // ranks)) * ranks
        dealt, left = left[:count], left[count:]
        own = dealt[rank::ranks]
        yield Hand(own or dealt[-1:], filler=not own)
