"""Compares a run's answers before and after training: the rows that changed, and a confusion table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.noise import Difference, difference
from trainer.ranking import LOSS, REWARD
from tunestack.watch.predictions import Prediction
from tunestack.watch.status import Status

MOST_ROWS = 10  # that got better, and that got worse
MOST_LABELS, LONGEST_LABEL = 20, 60


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: list[list[int]]
    """A row for each reference, with a column for each answer, and a last one for those that are no label."""


@dataclass(frozen=True)
class Answers:
    differences: dict[str, Difference]
    """Between before and after training, for each score."""
    score: str
    """The one by which `better` and `worse` go: what ranks the run, or else its first."""
    better: list[Prediction]
    worse: list[Prediction]
    confusion: Confusion | None


def compare_answers(status: Status, rows: Sequence[Prediction]) -> Answers | None:
    """Returns None for a run that has no scored rows."""
    names = [name for name in status.held_out if name not in (LOSS, REWARD)]
    differences = {name: found for name in names if (found := difference(row.values(name) for row in rows))}
    if not differences:
        return None
    score = status.ranked_by if status.ranked_by in differences else next(iter(differences))

    def gain(row: Prediction) -> float:
        before, after = row.values(score)
        return 0 if before is None or after is None else after - before

    better = sorted((row for row in rows if gain(row) > 0), key=gain, reverse=True)
    worse = sorted((row for row in rows if gain(row) < 0), key=gain)
    return Answers(differences, score, better[:MOST_ROWS], worse[:MOST_ROWS], confusion(rows))


def confusion(rows: Sequence[Prediction]) -> Confusion | None:
    """Counts the trained model's answers by reference, if the references are a few short, recurring texts."""
    labels = sorted({row.reference.strip() for row in rows})
    short = all(0 < len(label) <= LONGEST_LABEL and "\n" not in label for label in labels)
    if not (short and 2 <= len(labels) <= min(MOST_LABELS, len(rows) / 2)):
        return None
    # As for the built-in scores, the model's reasoning is no part of its answer.
    said = ((row.reference.strip(), row.after.rpartition("</think>")[2].strip()) for row in rows)
    counts = Counter((reference, answer if answer in labels else None) for reference, answer in said)
    return Confusion(
        labels, [[counts[reference, answer] for answer in (*labels, None)] for reference in labels]
    )
