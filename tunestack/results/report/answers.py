"""Compares a run's answers before and after training: those still wrong, those that changed, and a table."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.runs.changes import is_cut_off
from trainer.runs.noise import PairedTest
from trainer.runs.ranking import block
from trainer.runs.record import Prediction, TrainingResult
from trainer.runs.schema import MESSAGE, misfit
from tunestack.runs.status import RunStatus

MOST_ROWS = 10  # that are wrong, that got better, and that got worse
MOST_LABELS, LONGEST_LABEL = 20, 60


@dataclass(frozen=True)
class ConfusionMatrix:
    """A confusion matrix of the trained model's answers against the references."""

    labels: list[str]
    counts: list[list[int]]
    """A row for each reference, with a column for each answer, and a last one for those that are no label."""


@dataclass(frozen=True)
class ParsedAnswer:
    """A model's answer, split into its reasoning, its content and its tool calls."""

    reasoning: str
    content: str
    tool_calls: list[str]
    cut_off: bool


@dataclass(frozen=True)
class WrongAnswers:
    """The answers that are short of full marks after training."""

    counts: dict[str, tuple[int, int]]
    """For each score, how many are, and how many it applies to."""
    score: str
    rows: list[Prediction]
    """The lowest by `score`. Of equal ones, those that training made worse come first."""


@dataclass(frozen=True)
class AnswerComparison:
    """The comparison of one run's held-out answers before and after training, for the report."""

    wrong: WrongAnswers
    differences: dict[str, PairedTest]
    """Between before and after training, for each score."""
    score: str
    """The one by which `better` and `worse` go: what gave the verdict or the rank, or else the first."""
    better: list[Prediction]
    worse: list[Prediction]
    confusion: ConfusionMatrix | None


def compare_answers(
    status: RunStatus, result: TrainingResult, rows: Sequence[Prediction]
) -> AnswerComparison | None:
    """Returns None for a run that has no scored rows. `result` has the tests that its verdict comes from."""
    differences = result.score_tests
    if not (differences and rows):
        return None
    preferred = status.verdict and status.verdict.by, status.ranked_by, *differences
    score = next(name for name in preferred if name in differences)

    def gain(row: Prediction) -> float:
        before, after = row.values(score)
        return 0 if before is None or after is None else after - before

    better = sorted((row for row in rows if gain(row) > 0), key=gain, reverse=True)
    worse = sorted((row for row in rows if gain(row) < 0), key=gain)
    wrong = still_wrong(list(dict.fromkeys([score, *differences])), rows)
    return AnswerComparison(wrong, differences, score, better[:MOST_ROWS], worse[:MOST_ROWS], confusion(rows))


def still_wrong(scores: Sequence[str], rows: Sequence[Prediction]) -> WrongAnswers:
    """Lists the rows by the first of the scores that has any."""
    counts, wrong = {}, {}
    for score in scores:
        valued = []
        for row in rows:
            before, after = row.values(score)
            if after is not None:
                valued.append((after, -(before or 0), row))
        full = _full_marks([value for row in rows for value in row.values(score) if value is not None])
        wrong[score] = [row for after, _, row in sorted(valued, key=lambda each: each[:2]) if after < full]
        counts[score] = len(wrong[score]), len(valued)
    score = next((score for score in scores if wrong[score]), scores[0])
    return WrongAnswers(counts, score, wrong[score][:MOST_ROWS])


def _full_marks(values: Sequence[float]) -> float:
    """A user's score may have any range: it is then the highest value seen, or 0 for a penalty."""
    if values and min(values) < 0 and max(values) <= 0:
        return 0
    return max([1, *values])


def message(row: Prediction, when: str) -> ParsedAnswer:
    """Returns the answer `before` or `after` training. Earlier releases kept only its text."""
    stated, cut_off = block(row.line, f"{when}_message"), is_cut_off(row.line, when)
    if not stated or misfit(stated, MESSAGE):
        return ParsedAnswer("", getattr(row, when), [], cut_off)
    calls = [
        json.dumps(call.get("function", call), ensure_ascii=False) for call in stated.get("tool_calls", ())
    ]
    return ParsedAnswer(stated.get("reasoning_content") or "", stated.get("content") or "", calls, cut_off)


def confusion(rows: Sequence[Prediction]) -> ConfusionMatrix | None:
    """Counts the trained model's answers by reference, if the references are a few short, recurring texts."""
    labels = sorted({row.reference.strip() for row in rows})
    short = all(0 < len(label) <= LONGEST_LABEL and "\n" not in label for label in labels)
    if not (short and 2 <= len(labels) <= min(MOST_LABELS, len(rows) / 2)):
        return None
    # As for the built-in scores, the model's reasoning is no part of its answer.
    said = ((row.reference.strip(), row.after.rpartition("</think>")[2].strip()) for row in rows)
    counts = Counter((reference, answer if answer in labels else None) for reference, answer in said)
    return ConfusionMatrix(
        labels, [[counts[reference, answer] for answer in (*labels, None)] for reference in labels]
    )
