"""The forecast's time for evaluating and saving, beside that for starting and training."""

import pytest

from tests.fixtures.workspace import DEV
from tunestack.plan.forecast import words

ROWS = "data/rows.jsonl"
HELD_OUT = {"train": ROWS, "eval_fraction": 0.2}
LONG = {"max_steps": 2000}


def test_the_time_is_the_sum_of_four_phases(forecast):
    found = forecast(data=HELD_OUT, train=LONG)
    facts, lines = found.as_json(), dict(words.details(found))
    phases = facts["hours_by_phase"]
    assert list(phases) == ["starting", "training", "evaluating", "saving"]
    assert all(0 < fast < slow for fast, slow in phases.values())
    assert facts["hours"] == pytest.approx(tuple(map(sum, zip(*phases.values(), strict=True))))
    assert lines["Phases"].startswith("starting 3 min to 15 min, training ")


def test_evaluating_grows_with_what_is_evaluated(forecast):
    def hours(data=HELD_OUT, **keys):
        return forecast(data=data, train=LONG, eval={"every_steps": 1000} | keys).duration.phases[
            "evaluating"
        ][1]

    scores = {"scores": ["exact_match"]}
    assert forecast().duration.phases["evaluating"] == (0, 0)
    assert hours() < hours({"train": ROWS, "eval": ROWS}) < hours(every_steps=10)
    assert (
        hours() < hours(**scores, max_new_tokens=200) < hours(**scores) < hours(**scores, best="exact_match")
    )


def test_held_out_rows_that_were_not_counted_are_assumed(forecast):
    found = forecast(data={"train": ROWS, "eval": "hf://org/rows"}).duration
    assert (
        found.phases["evaluating"][0] > 0
        and "10% as many held-out rows as training rows" in found.assumptions
    )


def test_saving_stays_under_a_twentieth_unless_the_user_asks_for_more(workspace, forecast):
    workspace.write("environments/dev.yaml", DEV | {"pools": {"h100": {"gpu": "h100", "gpus_per_node": 8}}})

    def share(**checkpoint):
        found = forecast(
            method="full", train={"max_steps": 20_000}, compute={"pool": "h100"}, checkpoint=checkpoint
        ).duration
        return max(found.phases["saving"][end] / found.hours[end] for end in (0, 1))

    assert 0.005 < share() < 0.05 < 0.3 < share(every_steps=10)
