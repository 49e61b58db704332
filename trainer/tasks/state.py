"""Defines the training state, which is all that a task and the loop's callbacks know of each other."""

from dataclasses import dataclass, field

from trainer.distributed.batches import RowOrder
from trainer.model.plan import ExecutionPlan
from trainer.spec import Recipe
from trainer.tasks.tally import RowSum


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

    @property
    def latest(self) -> dict[str, float]:
        return self.steps[-1] if self.steps else self.before


@dataclass
class TrainingState:
    """What a run trains by, and how far it has come."""

    recipe: Recipe
    plan: ExecutionPlan
    order: RowOrder
    history: History
    step: int
    """The number of steps done, with those of earlier starts."""
    step_tokens: int = 0
    step_flops: float = 0.0
    """Like `step_tokens`, of the latest step on all ranks."""
    stopped_early: bool = False
