"""Defines the training state, which is all that a task and the loop's callbacks know of each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from trainer.distributed import ranks
from trainer.distributed.batches import StepSchedule
from trainer.model.plan import ExecutionPlan
from trainer.spec import Recipe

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


@dataclass
class History:
    """A run's metrics so far. Checkpoints hold them, so a resumed run reports as an uninterrupted one."""

    steps: list[dict[str, float]] = field(default_factory=list)
    before: dict[str, float] = field(default_factory=dict)
    reported_before: dict[str, float] = field(default_factory=dict)
    """The untrained model's metrics on the held-out rows that are kept from choosing."""
    tally_before: list[RowSum] = field(default_factory=list)
    """The untrained model's held-out measure on the reported rows, row by row."""
    answers_before: list[list[int]] = field(default_factory=list)
    questions: str = ""
    """A hash of the prompts that `answers_before` belong to."""
    answers_prompted: list[list[int]] = field(default_factory=list)
    prompted_questions: str = ""
    """Like the two above, with `eval.shots` in the prompts."""

    @property
    def latest(self) -> dict[str, float]:
        return self.steps[-1] if self.steps else self.before


@dataclass
class TrainingState:
    """What a run trains by, and how far it has come."""

    recipe: Recipe
    plan: ExecutionPlan
    order: StepSchedule
    history: History
    step: int
    """The number of steps done, with those of earlier starts."""
    step_tokens: int = 0
    step_flops: float = 0.0
    """Like `step_tokens`, of the latest step on all ranks."""
    stopped_early: bool = False
