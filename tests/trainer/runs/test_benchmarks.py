"""What benchmarks do to a run's verdict."""

from dataclasses import replace

import pytest

from trainer.runs.benchmarks import Measurement
from trainer.runs.verdict import with_verdict

GAIN = [{"json": {"before": 0, "after": 1}}] * 20
LOSS = [{"json": {"before": 1, "after": 0}}] * 20


def measured(right):
    values = [1] * right + [0] * (50 - right)
    return Measurement({"acc,none": right / 50}, "acc,none", True, 50, values, "rows")


def verdict(lost, predictions=GAIN, **keys):
    """Takes how many rows each benchmark has lost."""
    benchmarks = {f"b{n}": measured(30).compared_with(measured(30 - each)) for n, each in enumerate(lost)}
    scores = {"scores": {"json": {}}} if predictions else {}
    return with_verdict({"steps": 9, **scores, "benchmarks": benchmarks, **keys}, predictions)["verdict"]


@pytest.mark.parametrize(
    ("lost", "predictions", "outcome", "by"),
    [
        ([5], GAIN, "better", "json"),
        ([6], GAIN, "worse", "b0"),
        ([0, 6], GAIN, "better", "json"),  # p = 0.031 is no longer enough
        ([0, 7], GAIN, "worse", "b1"),
        ([9], LOSS, "worse", "json"),
        ([9], [], "worse", "b0"),
        ([-15], [], "not measured", None),
    ],
)
def test_only_a_drop_beyond_noise_counts(lost, predictions, outcome, by):
    found = verdict(lost, predictions)
    assert (found["outcome"], found["by"]) == (outcome, by)
    assert ("acc fell from 0.6000" in found["evidence"]) == (outcome == "worse")


def test_the_cause_is_forgetting_unless_training_diverged():
    assert "overwritten" in verdict([9])["cause"]
    assert "diverged" in verdict([9], curve={"loss_first": 2, "loss_last": 9})["cause"]


def test_a_gain_is_not_trusted_beside_a_benchmark_that_failed():
    found = verdict([], benchmark_errors={"piqa": "KeyError"})
    assert found["outcome"] == "not measured" and found["evidence"].endswith("the benchmark piqa failed")


@pytest.mark.parametrize(("after", "outcome"), [(12, "worse"), (10.001, "better"), (8, "better")])
def test_a_perplexity_is_worse_if_it_rises_by_more_than_a_trace(after, outcome):
    first, last = (Measurement({"ppl": each}, "ppl", False, 50, [-each] * 50, "rows") for each in (10, after))
    assert verdict([], benchmarks={"text": first.compared_with(last)})["outcome"] == outcome


def test_other_rows_are_not_compared():
    assert measured(30).compared_with(replace(measured(30), fingerprint="others")) is None
