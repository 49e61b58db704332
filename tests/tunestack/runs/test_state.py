"""Which fact about a run decides its state. test_status.py observes those facts on a real API server."""

import pytest

from trainer.runs.ending import Ending, EndingNote
from tunestack.runs.state import AGAIN, Observation, WorkloadObservation, state_of

RUNNING, WAITING = WorkloadObservation("active"), WorkloadObservation("active", "no node")
SUCCEEDED, FAILED = WorkloadObservation("finished"), WorkloadObservation("failed", "its Job failed")
STOPPED, OUT_OF_TIME = Ending(1, "stopped", "by hand"), Ending(1, "time", "used up")
UP = {"in_environment": True, "cluster": "up", "has_begun": True}
DOWN, NOT_ASKED, LOCAL = UP | {"cluster": "down"}, UP | {"cluster": "not asked"}, {"has_begun": True}
BY_HAND = f"`tunestack up` resumes it; if its workload was deleted by hand, {AGAIN}"

CASES = {
    "a result outranks an ending": (DOWN | {"has_result": True, "in_folder": STOPPED}, "finished", ""),
    "a result outranks a failed workload": (UP | {"has_result": True, "workload": FAILED}, "finished", ""),
    "success needs no result": (UP | {"workload": SUCCEEDED, "in_folder": STOPPED}, "finished", ""),
    "active": (UP | {"workload": RUNNING}, "running", ""),
    "active, and held up": (UP | {"workload": WAITING}, "waiting", "no node"),
    "active, and ended": (UP | {"workload": WAITING, "in_folder": STOPPED}, "stopping", "by hand"),
    "active in a later attempt": (
        UP | {"workload": RUNNING, "in_folder": STOPPED, "attempt": 2},
        "running",
        "",
    ),
    "an ending outranks a failed workload": (
        UP | {"workload": FAILED, "in_folder": OUT_OF_TIME},
        "out of time",
        f"used up; {AGAIN}",
    ),
    "a failed workload outranks the notes": (
        UP | {"workload": FAILED, "by_supervisor": OUT_OF_TIME, "note": EndingNote(1, 1)},
        "failed",
        "its Job failed",
    ),
    "stopped": (DOWN | {"in_folder": STOPPED}, "stopped", f"by hand; {AGAIN}"),
    "bad input": (DOWN | {"in_folder": Ending(1, "bad input", "row 3")}, "failed", f"row 3; {AGAIN}"),
    "finished outside the bucket": (DOWN | {"in_folder": Ending(1, "finished", "so")}, "finished", ""),
    "deleted before down": (DOWN | {"in_folder": Ending(1, "gone", None)}, "ended", f"ended; {AGAIN}"),
    "a local run needs no new attempt": (LOCAL | {"in_folder": OUT_OF_TIME}, "out of time", "used up"),
    "the folder outranks the supervisor": (
        UP | {"in_folder": STOPPED, "by_supervisor": OUT_OF_TIME},
        "stopped",
        f"by hand; {AGAIN}",
    ),
    "the supervisor outranks a note": (
        UP | {"by_supervisor": OUT_OF_TIME, "note": EndingNote(1, 1)},
        "out of time",
        f"used up; {AGAIN}",
    ),
    "so does the copy of its record": (
        UP | {"note": EndingNote(1, 1, by_supervisor=OUT_OF_TIME)},
        "out of time",
        f"used up; {AGAIN}",
    ),
    "noted as stopped": (UP | {"note": EndingNote(over=1, stopped=1)}, "stopped", AGAIN),
    "noted as over": (
        UP | {"note": EndingNote(over=1)},
        "ended",
        "it was over when the environment was taken down; its folder says how",
    ),
    "no ending counts for a later attempt": (
        UP
        | {
            "attempt": 2,
            "in_folder": STOPPED,
            "by_supervisor": STOPPED,
            "note": EndingNote(1, 1, 1, STOPPED),
        },
        "interrupted",
        BY_HAND,
    ),
    "never deployed": (DOWN | {"has_begun": False}, "not deployed", ""),
    "never started": ({}, "not started", ""),
    "a heartbeat here": (LOCAL | {"has_heartbeat": True}, "running", ""),
    "a heartbeat in a bucket": (NOT_ASKED | {"has_heartbeat": True}, "running", ""),
    "a heartbeat that the cluster denies": (UP | {"has_heartbeat": True}, "interrupted", BY_HAND),
    "a crash here": (LOCAL | {"last_exit_code": 1}, "failed", "`tunestack logs` shows why"),
    "a crash before down": (DOWN | {"last_exit_code": 1}, "interrupted", "`tunestack up` resumes it"),
    "interrupted here": (LOCAL | {"last_exit_code": 75}, "interrupted", "`tunestack run` resumes it"),
    "its experiment is gone": (UP | {"in_workspace": False}, "interrupted", ""),
}


@pytest.mark.parametrize(("facts", "name", "note"), CASES.values(), ids=CASES)
def test_the_state(facts, name, note):
    assert state_of(Observation(**facts)) == (name, note)
