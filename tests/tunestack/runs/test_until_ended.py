from functools import partial

import pytest

from stacks.cloud.errors import CloudError
from tests.fixtures.run_folders import SWEEP, run_files, save, scored_files
from trainer.runs.record import LocalFiles
from tunestack.runs import until_ended


@pytest.fixture(autouse=True)
def events(monkeypatch):
    """What happens after so many seconds of waiting, on a clock that only the waiting moves."""
    planned, now = {}, [0]

    def sleep(seconds):
        now[0] += seconds
        assert now[0] < 1000, "it waits for ever"
        planned.pop(now[0], lambda: None)()

    monkeypatch.setattr(until_ended, "sleep", sleep)
    monkeypatch.setattr(until_ended, "monotonic", lambda: now[0])
    return planned


def ended(reason):
    return {"starts": [(60, 2)], "ended": {"attempt": 1, "reason": reason, "message": ""}}


@pytest.mark.parametrize(
    ("endings", "code"),
    [
        ([{"result": {}}], 0),
        ([{"starts": [(60, 1)]}], 1),
        ([ended("stopped")], 1),
        ([ended("time")], 2),
        ([ended("bad input")], 2),
        ([{"starts": [(60, 75)]}], 75),
        ([{"starts": [(60, 75)]}, ended("time")], 2),
        ([ended("time"), ended("failed")], 1),
    ],
)
def test_it_waits_for_every_run_and_exits_by_the_gravest_outcome(events, tunestack, tmp_path, endings, code):
    save(tmp_path / "runs/done/a", run_files("done/a", result={}))
    for number, ending in enumerate(endings):
        run = f"x/{number}"
        folder = save(tmp_path / "runs" / run, run_files(run, starts=[(60, None)]))
        events[3 + number] = partial(save, folder, run_files(run, **ending))
    shown = tunestack("status", "--wait", code=code)
    assert not events and "running" not in shown.out and shown.err.startswith("x/0 is running")


@pytest.mark.parametrize(("second_begins", "code"), [(10, 0), (500, 2)])
def test_a_local_sweeps_next_run_is_awaited_but_not_for_ever(
    events, workspace, tunestack, second_begins, code
):
    workspace.experiment(**SWEEP)
    first, second = (workspace.load("sweep={}", f"train.seed={seed}").id for seed in (1, 2))
    runs = workspace.root / "runs"
    save(runs / first, run_files(first))
    events[1] = lambda: workspace.experiment(train={"seed": 3})  # An edit doesn't change what is awaited.
    events[2] = lambda: save(runs / first, scored_files(first, [1]))
    events[second_begins] = lambda: save(runs / second, scored_files(second, [1]))
    assert ("not started" in tunestack("status", "x", "--wait", code=code).out) == bool(code)


@pytest.mark.parametrize(("recovers", "code"), [(300, 0), (900, 1)])
def test_it_outlasts_a_passing_error(events, tunestack, tmp_path, monkeypatch, recovers, code):
    def fail(*_):
        raise CloudError("can't reach the bucket")

    folder, read = save(tmp_path / "a", run_files("x/a")), LocalFiles.read
    events[1] = lambda: monkeypatch.setattr(LocalFiles, "read", fail)
    events[2] = lambda: save(folder, {"result.json": "{}"})
    events[recovers] = lambda: monkeypatch.setattr(LocalFiles, "read", read)
    assert tunestack("status", "a", "--wait", code=code).err.count("warning: can't reach") == 1


def test_no_runs_is_no_success(tunestack):
    assert "no run to wait for" in tunestack("status", "--wait", code=2).err
