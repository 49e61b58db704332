"""What `check`, the review and `up` refuse, and what they remark on."""

import math

import pytest

from tests.fixtures.workspace import DEV
from tunestack.plan.forecast.diagnosis import refusals, warnings

LONG = {"train": {"max_steps": 1000}, "rows": 1000, "words": 200}


def remarks(found):
    return {each.key: each.message for each in warnings(found.workload.target, [found])}


def test_a_run_that_cannot_finish_is_refused_with_the_hours_that_would_do(forecast, tunestack):
    short, long = forecast(**LONG).duration.hours
    [refusal] = refusals([forecast(**LONG, compute={"max_hours": short / 2})])
    assert refusal.key == "compute.max_hours" and f"set `max_hours: {math.ceil(long)}`" in refusal.message
    assert "max_hours" in tunestack("check", "--offline", code=2).err
    assert not refusals([forecast(**LONG, compute={"max_hours": math.ceil(long)})])


@pytest.mark.parametrize(
    "keys",
    [
        {
            "eval": {"patience": 2, "every_steps": 10},
            "data": {"train": "data/rows.jsonl", "eval_fraction": 0.1},
        },
        {"compute": {"max_hours": 0.1, "attempt": 100}},  # which goes on where the others ended
        {"train": {}, "data": {"train": "gs://ours/rows.jsonl", "max_rows": 100_000}},  # of perhaps ten
    ],
)
def test_one_that_may_end_sooner_is_only_warned_of(forecast, keys):
    found = forecast(**LONG | {"compute": {"max_hours": 0.1}} | keys)
    assert not refusals([found]) and "may stop it unfinished" in remarks(found)["compute.max_hours"]
    assert found.expected_usd == pytest.approx((0.1124, 0.1124), abs=0.01)


def test_a_run_that_max_hours_may_cut_short_is_warned_of_with_the_cost_of_finishing(forecast):
    short, long = forecast(**LONG).duration.hours
    found = forecast(**LONG, compute={"max_hours": short + 0.1})
    assert (
        not refusals([found]) and f"{long:,.1f} h, which would cost $" in remarks(found)["compute.max_hours"]
    )
    assert not remarks(forecast(**LONG, compute={"max_hours": long + 0.1}))


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"train": {"epochs": 250}}, "train.epochs", "250 epochs over 32 rows"),
        ({"train": {"epochs": 250}, "model": "org/unknown"}, "train.epochs", "250 epochs over 32 rows"),
        ({"train": {"max_steps": 500}}, "train.max_steps", "250 epochs"),
        ({"train": {"learning_rate": 2.0}}, "train.learning_rate", "wreck"),
        ({"train": {"learning_rate": 2e-14}}, "train.learning_rate", "too low"),
        ({"train": {"global_batch_size": 64}}, "train.global_batch_size", "more than all 32 rows"),
        ({"compute": {"max_hours": 240}}, "compute.max_hours", "1 would do"),
    ],
)
def test_a_likely_slip_is_remarked_on(forecast, keys, key, words):
    [(found, message)] = remarks(forecast(rows=32, words=20, **keys)).items()
    assert found == key and words in message


def test_usual_settings_draw_no_remark(forecast):
    assert not remarks(forecast(rows=32, words=20, train={"epochs": 5, "learning_rate": 1e-3}))


def test_the_environments_own_warnings_are_among_them(workspace, forecast):
    workspace.write("environments/dev.yaml", DEV | {"supervisor": {"enabled": False}})
    assert set(remarks(forecast(compute={"kind": "mpijob"}))) == {"supervisor.enabled", "compute.kind"}
