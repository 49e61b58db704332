"""The billed time by phase, from the records of a run's starts."""

import json
from dataclasses import asdict

import pytest

from trainer.launch.attempt import AttemptFolder
from trainer.runs.billed_time import PHASES, phases_name, split
from trainer.runs.folder import StartRecord, read_json, start_name, write_json
from trainer.runs.record import RunRecord


def start(seconds, waited=0):
    return asdict(StartRecord("x/1", 1, 0, 1e9, "", 1, seconds, waited=waited))


def phases(*seconds):
    return dict(zip(PHASES, seconds, strict=True))


@pytest.mark.parametrize(
    ("starts", "timed", "expected", "count"),
    [
        ([start(100, waited=20)], {1: phases(30, 70, 10, 5)}, phases(35, 70, 10, 5), 1),
        (
            [start(100), start(50)],
            {1: phases(10, 90, 0, 0), 2: phases(10, 30, 6, 4)},
            phases(20, 120, 6, 4),
            2,
        ),
        ([start(40), start(50)], {2: phases(10, 30, 6, 4)}, phases(50, 30, 6, 4), 2),
        ([start(42)], {1: phases(10, 30, 6, 4)}, phases(10, 30, 6, 4), 1),
        ([start(900, waited=None), start(50)], {2: phases(10, 30, 6, 4)}, phases(10, 30, 6, 4), 1),
        ([None, start(50)], {1: phases(1, 2, 3, 4), 2: phases(10, 30, 6, "4")}, phases(51, 2, 3, 4), 2),
    ],
    ids=[
        "with the wait for peers",
        "resumed",
        "killed while loading",
        "the heartbeat lags",
        "begun by an earlier release",
        "damaged records",
    ],
)
def test_every_start_counts(starts, timed, expected, count):
    assert split(dict(enumerate(starts, 1)), timed) == {"billed_seconds": expected, "starts": count}


def test_a_script_has_no_phases():
    assert split({1: start(100)}, {1: None}) == {}


def test_the_launcher_adds_a_start_whose_ranks_were_killed_and_leaves_a_finished_run_alone(tmp_path):
    folder = AttemptFolder(tmp_path, "x/1")
    folder.describe({"billed_seconds": phases(10, 0, 0, 0)})
    write_json(tmp_path / start_name(1), start(100))
    write_json(tmp_path / phases_name(1), phases(10, 80, 5, 0))
    assert RunRecord.at(tmp_path).billed_seconds == phases(15, 80, 5, 0)
    folder.update_billed_time()
    assert read_json(tmp_path / "run.json")["billed_seconds"] == phases(15, 80, 5, 0)

    (tmp_path / "result.json").write_text(json.dumps({}))
    write_json(tmp_path / start_name(1), start(103))
    folder.update_billed_time()
    assert RunRecord.at(tmp_path).billed_seconds == phases(15, 80, 5, 0)
