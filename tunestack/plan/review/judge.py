"""Says where a run sends its rows to be judged, and about how many."""

import math

from trainer.datasets.rows import counted
from trainer.spec import Settings
from trainer.spec.judge import JUDGE, Judge
from trainer.spec.tasks import GROUP_SIZE
from tunestack.plan.forecast.work import TrainingWork


def sends(judge: Judge, rows: int | None) -> str:
    """Returns a clause of Markdown. None is a number that isn't known. A valid host holds no backtick."""
    amount = "an unknown number of rows" if rows is None else f"about {counted(rows, 'row')}"
    return f"sends {amount} to `{judge.host}`"


def judged_rows(settings: Settings, work: TrainingWork | None) -> int | None:
    """Counts a row once for each of its answers. Returns None if that depends on rows that weren't read."""
    if settings.generates:
        return work.rows * settings.generate.samples if work and work.rows else None
    held_out, steps = (work.held_out, work.steps) if work else (None, None)
    every = settings.eval.every_steps or (work and work.steps_per_epoch)
    evaluations = 1 + math.ceil(steps / every) if steps and every else None  # with the one before training
    total = 0
    if JUDGE in settings.eval.all_scores:
        answered = min(settings.eval.max_rows, held_out or settings.eval.max_rows)
        if settings.eval.deciding_score != JUDGE:
            total += 2 * answered
        elif evaluations:
            total += evaluations * answered
        else:
            return None
        if settings.eval.shots:  # The starting model answers once more, leaving out any rows that choose.
            total += answered
    if JUDGE in settings.rewards:
        if not (work and work.rows_trained) or held_out is None or (held_out and not evaluations):
            return None
        prompts = work.rows_trained + held_out * (evaluations or 0)
        total += prompts * int(settings.trl_arguments.get("num_generations", GROUP_SIZE))
    return total
