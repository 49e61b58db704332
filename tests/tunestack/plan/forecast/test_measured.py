"""Once a similar run has finished in the environment, the forecast takes its speed."""

import json

import pytest

from stacks.workloads.manifests import manifests
from trainer import variables
from tunestack.plan.forecast.run import forecasts_in

TRAIN = {"max_steps": 1000}
DATA = {"train": "data/rows.jsonl", "eval": "data/rows.jsonl"}


@pytest.fixture
def after(workspace, forecast, google):
    """Forecasts a run of 100-token rows after one whose steps of 1,600 tokens took 9 s has finished."""
    found = forecast(rows=32, words=99, train=TRAIN, data=DATA)
    target, run = found.workload.target, found.workload.run
    hardware = "1 x g2-standard-24, 2 on each"
    assert json.dumps({"name": variables.HARDWARE, "value": hardware}) in json.dumps(manifests(target, run))
    google.resources[f"storage/b/{target.bucket}"] = {"name": target.bucket}

    def of(result=None, recipe=None, offline=False, **described):
        stated = run.recipe.model_dump(mode="json") | (recipe or {})
        stated["train"] |= {"learning_rate": 1e-3, "seed": 7}
        choices = {"precision": "bf16", "sharding": "ddp", "offload": False, "gradient_checkpointing": False}
        files = {
            "run.json": {"format": 2, "recipe": stated, "hardware": hardware} | choices | described,
            "result.json": {"steps": 50, "tokens": 50 * 1600, "seconds": 50 * 9} | (result or {}),
        }
        for name, content in files.items():
            google.objects[target.bucket, f"runs/earlier/0123456789/{name}"] = json.dumps(content).encode()
        return forecasts_in(target, [run], offline=offline)[run.id].duration

    of.estimate = found.duration
    return of


def test_a_similar_runs_speed_is_taken_and_scaled_by_the_tokens(after):
    assert after().phases["training"] == pytest.approx((0.9 * 2.5, 1.2 * 2.5))
    assert after().phases["starting"] == pytest.approx(
        (3 / 60, 15 / 60)
    )  # which an earlier release didn't time
    assert after().assumptions[0] == "the speed of earlier/0123456789"
    assert after({"tokens": 50 * 1000}).phases["training"][0] == pytest.approx(0.9 * 2.5 * 1.6)


def test_its_other_phases_are_taken_where_their_settings_are_the_same(after):
    billed = {
        "billed_seconds": {"starting": 720, "training": 9000, "evaluating": 36, "saving": 360},
        "starts": 2,
    }
    totals = {"steps": 1000, "tokens": 1000 * 1600, "seconds": 1000 * 9}
    same = after(totals, **billed).phases
    assert same["starting"] == pytest.approx((0.9 * 0.1 + 2 / 60, 1.2 * 0.1 + 8 / 60))
    assert same["evaluating"] == pytest.approx((0.9 * 0.01, 1.2 * 0.01), rel=0.01)
    assert same["saving"] == pytest.approx((0.9 * 0.1, 1.2 * 0.1), rel=0.01)
    assert after(**billed).phases["evaluating"][0] > 5 * same["evaluating"][0]  # which had fewer epochs
    other = after(totals, {"eval": {"every_steps": 7}, "checkpoint": {"every_steps": 7}}, **billed).phases
    assert other == after(totals).phases | {"starting": same["starting"]}


def test_the_planner_takes_it_from_the_metrics_as_it_may_not_read_the_result(after, google, workspace):
    expected = after().hours
    lines = [{"step": step, "tokens": 1600, "seconds": 9} for step in range(50)] + [{"eval_loss": 1}]
    metrics = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
    google.objects[workspace.target().bucket, "runs/earlier/0123456789/metrics.jsonl"] = metrics
    google.meddle = lambda verb, path: 403 if "%2Fresult.json" in path.partition("?")[0] else None
    assert after({"seconds": 1}).hours == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"hardware": "1 x h100"},
        {"sharding": "zero3"},
        {"offload_activations": True},
        {"recipe": {"model": "another/model"}},
        {"recipe": {"method": "qlora"}},
        {"recipe": {"a_key_of_a_later_release": 1}},
        {"result": {"steps": 3}},
        {"result": {"tokens": 50 * 16000}},
        {"result": {"seconds": "long"}},
        {"offline": True},
    ],
    ids=str,
)
def test_any_other_runs_is_not(after, changes):
    assert after(**changes) == after.estimate
