"""Chooses each step's rows, and splits them into micro-batches for the ranks.

The first depends on the data and the `train` block alone. The second depends on the hardware, and can't
change the result, because each micro-batch is weighted by its share of the whole step.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from trainer.spec import Train

T = TypeVar("T")


@dataclass(frozen=True)
class StepSchedule:
    """A run's schedule: each step's rows, and how warm-up and decay scale its learning rate."""

    rows: int
    train: Train
    stored_steps: int | None = None
    """The number of steps that the run began with."""
    warmup_offset: int = 1
    """How many steps up its ramp the warm-up begins."""

    @property
    def steps_per_epoch(self) -> int:
        return self.train.steps_per_epoch(self.rows)

    @property
    def steps(self) -> int:
        return self.stored_steps or self.train.steps(self.rows)

    def rate_share(self, done: int) -> float:
        """Returns the share of the learning rate for the update that follows so many."""
        warmup = math.ceil(self.steps * self.train.warmup_ratio)
        if done < warmup:
            ramp = warmup + self.warmup_offset if warmup < self.steps else warmup
            return (done + self.warmup_offset) / ramp
        progress = (done - warmup) / max(1, self.steps - warmup)
        decays = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return max(0.0, decays[self.train.schedule])

    def after(self, done: int) -> Iterator[list[int]]:
        """Yields the row numbers of each step that is left. An epoch's last step may be short."""
        size, order = self.train.batch_size, None
        for step in range(done, self.steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if order is None or position == 0:
                order = np.arange(self.rows)
                if self.train.shuffle:  # RandomState's stream is the same in every version of NumPy
                    np.random.RandomState([self.train.seed, epoch]).shuffle(order)
            yield order[position * size : (position + 1) * size].tolist()


@dataclass(frozen=True)
class MicroBatchRows(Generic[T]):
    """The rows of one micro-batch, before they are collated."""

    rows: list[T]
    filler: bool  # another rank's row, computed only to keep in step with the others, and given no weight


def split_padded(
    rows: Sequence[T], length: Callable[[T], int], capacity: Callable[[int], int], rank: int, ranks: int
) -> Iterator[MicroBatchRows[T]]:
    """Yields one rank's micro-batches. In each round all ranks hold equally many rows, as TRL requires.

    Rows of like length go together. `capacity` says how many rows of a length a device takes.
    """
    left = sorted(rows, key=length, reverse=True)
    while left:
        count = max(1, min(capacity(length(left[0])), len(left) // ranks)) * ranks
        taken, left = left[:count], left[count:]
        own = taken[rank::ranks]
        yield MicroBatchRows(own or taken[-1:], filler=not own)


def split_packed(
    rows: Sequence[T], length: Callable[[T], int], tokens: int, most: int, rank: int, ranks: int, even: bool
) -> Iterator[MicroBatchRows[T]]:
    """Yields one rank's micro-batches of unpadded rows: as few as fit, and of similar token counts.

    Each has at most `most` rows, and more than `tokens` only if it is one row. With `even`, all ranks hold
    equally many rows in each round.
    """
    left = sorted(rows, key=length, reverse=True)
    lengths = [length(row) for row in left]
    rounds = max(math.ceil(sum(min(size, tokens) for size in lengths) / tokens / ranks), 1)
    while not (batches := _spread(lengths, tokens, _row_limits(len(left), rounds, most, ranks, even))):
        rounds += 1
    for own in batches[rank::ranks]:
        yield MicroBatchRows([left[row] for row in own] or left[-1:], filler=not own)


def _row_limits(rows: int, rounds: int, most: int, ranks: int, even: bool) -> list[int]:
    """Returns how many rows each micro-batch may take, round by round."""
    if not even:
        return [most] * rounds * ranks
    if odd := rows % ranks:  # these get a round of their own
        return _row_limits(rows - odd, rounds - 1, most, ranks, even) + [1] * odd + [0] * (ranks - odd)
    shares = [(rows // ranks + turn) // rounds for turn in range(rounds)]
    return [min(share, most) for share in shares for _ in range(ranks)]


def _spread(lengths: list[int], tokens: int, limits: list[int]) -> list[list[int]] | None:
    """Gives each row to the lightest micro-batch that has room. Returns None if they don't fit."""
    batches: list[list[int]] = [[] for _ in limits]
    lightest = [(0, batch) for batch, room in enumerate(limits) if room]
    for row, length in enumerate(lengths):
        if not lightest:
            return None
        held, batch = heapq.heappop(lightest)
        if held and held + length > tokens:
            return None
        batches[batch].append(row)
        if len(batches[batch]) < limits[batch]:
            heapq.heappush(lightest, (held + length, batch))
    return batches
