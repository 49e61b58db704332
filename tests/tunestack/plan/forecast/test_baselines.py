"""What `check` says of `eval.shots` and `eval.benchmarks`."""

import os

import pytest

from tests.fixtures.benchmarks import CHOICE, write_tasks
from tests.fixtures.rows import json_lines
from trainer.sizing.memory import Footprint
from trainer.sources import benchmarks
from tunestack.plan.forecast import diagnosis

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_variables(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))


def test_shots_take_time(workspace, forecast):
    workspace.write("qa.jsonl", json_lines([{"prompt": f"{n} " * 99, "completion": "a"} for n in range(99)]))
    data, scores = {"train": "qa.jsonl", "eval_fraction": 0.2}, {"scores": "json"}
    found = [forecast(data=data, eval=scores | {"shots": shots}) for shots in (None, 1, 20)]
    none, one, many = (each.duration.phases["evaluating"][0] for each in found)
    assert none < one < many


def test_shots_on_plain_text_are_refused(forecast):
    data = {"train": "data/rows.jsonl", "eval_fraction": 0.2}
    (problem,) = forecast(data=data, eval={"scores": "json", "shots": 2}).data_problems
    assert "eval.shots: needs prompts with answers" in str(problem)


def test_each_benchmark_and_its_rows_take_time_and_leave_the_id(workspace, forecast):
    write_tasks(workspace.root / "own", a=CHOICE, b=CHOICE)
    settings = (
        {},
        {"benchmarks": "piqa"},
        {"benchmarks": "./own"},
        {"benchmarks": "piqa", "benchmark_rows": 5000},
    )
    none, one, two, long = found = [forecast(eval=each) for each in settings]
    for end in 0, 1:
        hours = [each.duration.phases["evaluating"][end] for each in found]
        assert 0 == hours[0] < hours[1] == pytest.approx(hours[2] / 2) and hours[3] > 9 * hours[1]
    assert none.workload.run.id == one.workload.run.id == two.workload.run.id == long.workload.run.id
    assert "a.yaml" in two.workload.run.inputs["./own"].named


def test_check_names_an_unknown_one_if_it_can(workspace, tunestack, monkeypatch):
    workspace.experiment(eval={"benchmarks": ["piqqa"]})
    monkeypatch.chdir(workspace.root)
    said = tunestack("check", "--offline", code=2).err
    assert "experiment x: eval.benchmarks: lm-eval has no task 'piqqa'; did you mean 'piqa'?" in said
    monkeypatch.setattr(benchmarks, "find_spec", lambda _: None)
    assert "eval.benchmarks: only the pod can check them" in tunestack("check", "--offline").err


def test_a_model_that_no_device_can_gather_is_refused(forecast, monkeypatch):
    found = forecast(eval={"benchmarks": "piqa"})
    assert not diagnosis.refusals([found])
    monkeypatch.setattr(Footprint, "gathers_to_sample", lambda *_: False)
    assert [each.key for each in diagnosis.refusals([found])] == ["eval.benchmarks"]
