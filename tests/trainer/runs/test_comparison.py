"""The intervals of a score, and the verdict on two models."""

import random

import pytest

from trainer.runs.comparison import ComparedAnswers, ModelComparison
from trainer.runs.intervals import estimate


@pytest.mark.parametrize(
    ("values", "low", "high"),
    [
        ([1] * 81 + [0] * 182, 0.2553, 0.3662),  # Newcombe's examples of Wilson's interval
        ([0] * 20, 0, 0.1611),
        ([2, 4], -9.706, 15.706),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 10], 3.3341, 7.6659),
    ],
)
def test_an_interval_is_wilsons_or_students(values, low, high):
    found = estimate(values, range(len(values)))
    assert (found.low, found.high) == pytest.approx((low, high), abs=1e-3)


@pytest.mark.parametrize("values", [[0, 1, 1, 1, 0, 1], [0.2, 0.9, 0.4, 0.5, 0.1, 0.7]])
def test_copies_of_a_row_narrow_no_interval(values):
    once, copied = estimate(values, range(6)), estimate(values * 5, [*range(6)] * 5)
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


def test_an_interval_covers_the_true_mean_19_times_in_20():
    draw = random.Random(0)
    found = [estimate([draw.random() for _ in range(8)], range(8)) for _ in range(2000)]
    assert sum(each.low < 0.5 < each.high for each in found) / 2000 == pytest.approx(0.95, abs=0.02)


def compared(*rows, units=None, unchecked=(), judged=None):
    """Each row has the old and the new value of each score."""
    answers = [
        ComparedAnswers("", units[n] if units else n, "", "", "", "", dict(zip("ab", row, strict=False)))
        for n, row in enumerate(rows)
    ]
    return ModelComparison("old", "new", "ab", answers, 0, len(rows), (0, 0), unchecked, judged)


UP, DOWN, SAME = (0, 1), (1, 0), (1, 1)


@pytest.mark.parametrize(
    ("comparison", "verdict"),
    [
        (compared(*[[UP]] * 6), "better"),
        (compared(*[[DOWN]] * 6), "worse"),
        (compared(*[[DOWN]] * 5), "too few rows to tell"),
        (compared(*[[SAME]] * 19), "too few rows to tell"),
        (compared(*[[SAME]] * 15, *[[DOWN]] * 5), "no clear change"),
        (compared(*[[UP, DOWN]] * 30), "worse"),
        (compared(*[[SAME, UP]] * 6, *[[SAME, SAME]] * 20), "no clear change"),  # p = 0.031, of two scores
        (compared(*[[SAME, UP]] * 7), "better"),
        (compared(*[[DOWN]] * 30, units=[1, 2, 3] * 10), "too few rows to tell"),
        (compared(*[[UP]] * 30, unchecked=["new"]), "can't be told"),
        (compared(*[[UP]] * 30, [], judged="a"), "better"),  # A row without a value is an unreadable verdict.
        (compared(*[[UP]] * 12, *[[]] * 12, judged="a"), "no clear change"),
        (compared(*[[SAME]] * 30, *[[]] * 6, judged="a"), "can't be told"),
        (compared(*[[UP]] * 30, judged="b"), "can't be told"),
        (compared(*[[DOWN]] * 6, *[[]] * 30, judged="a"), "worse"),
        (compared(), "too few rows to tell"),
    ],
)
def test_the_verdict(comparison, verdict):
    assert comparison.verdict == verdict
