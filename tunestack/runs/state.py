"""Decides a run's state from one observation of it. Nothing here asks a cluster or reads a file."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainer.errors import EXIT_FAILED
from trainer.runs.ending import Ending, EndingNote, of_attempt
from trainer.supervisor.objects import Phase

AGAIN = "raise compute.attempt to start it again"
_ENDED_AS = {"stopped": "stopped", "time": "out of time", "finished": "finished", "gone": "ended"}


class RunState(NamedTuple):
    """The word for where a run stands, with a note on why."""

    name: str
    note: str = ""
    """Our words, and on further lines the cluster's own."""


@dataclass(frozen=True)
class WorkloadObservation:
    """What the cluster says of a run's Job, JobSet, MPIJob or TrainJob."""

    phase: Phase
    why: str | None = None
    """Why an active one isn't training yet, or why it has failed."""


@dataclass(frozen=True)
class Observation:
    """The facts about a run at one moment, from its folder, the cluster and the workspace."""

    attempt: int = 1
    """The one that is deployed, or else that would be."""
    has_result: bool = False
    has_begun: bool = False
    has_heartbeat: bool = False
    last_exit_code: int | None = None
    in_folder: Ending | None = None
    """Its ended.json, of whichever attempt."""
    workload: WorkloadObservation | None = None
    by_supervisor: Ending | None = None
    note: EndingNote = field(default_factory=EndingNote)
    in_workspace: bool = True
    """Whether an experiment still describes it."""
    in_environment: bool = False
    cluster: Literal["not asked", "down", "up"] = "not asked"


def state_of(seen: Observation) -> RunState:
    """The first of these that applies decides:

    1. A result, or a workload that has succeeded.
    2. An active workload, even if its attempt has been ended: its pods may still be saving.
    3. The attempt's ended.json, which knows more than a controller does.
    4. A failed workload.
    5. With no workload, the supervisor's record, and then what `stop` or `down` noted in the cluster.
    6. The folder's start records.
    """
    workload, ending = seen.workload, of_attempt(seen.in_folder, seen.attempt)
    if seen.has_result or (workload and workload.phase == "finished"):
        return RunState("finished")
    if workload and workload.phase == "active":
        if ending:
            return RunState("stopping", ending.message or "")
        return RunState("waiting", workload.why) if workload.why else RunState("running")
    if ending:
        return _ended(ending, seen)
    if workload:
        return RunState("failed", workload.why or "")
    for recorded in seen.by_supervisor, seen.note.by_supervisor:
        if ending := of_attempt(recorded, seen.attempt):
            return _ended(ending, seen)
    if seen.note.stopped == seen.attempt:
        return RunState("stopped", AGAIN)
    if seen.note.over == seen.attempt:
        return RunState("ended", "it was over when the environment was taken down; its folder says how")
    return _by_start_records(seen)


def _ended(ending: Ending, seen: Observation) -> RunState:
    name = _ENDED_AS.get(ending.reason, "failed")
    if name == "finished":
        return RunState(name)
    message = name if ending.message is None else ending.message
    return RunState(name, f"{message}; {AGAIN}" if seen.in_environment else message)


def _by_start_records(seen: Observation) -> RunState:
    asked = seen.cluster != "not asked"
    if not seen.has_begun:
        return RunState("not deployed" if asked else "not started")
    if seen.has_heartbeat and not asked:
        return RunState("running")
    if not seen.in_environment and seen.last_exit_code == EXIT_FAILED:
        return RunState("failed", "`tunestack logs` shows why")
    if not seen.in_workspace:
        return RunState("interrupted")
    by_hand = f"; if its workload was deleted by hand, {AGAIN}" if seen.cluster == "up" else ""
    return RunState(
        "interrupted", f"`tunestack {'up' if seen.in_environment else 'run'}` resumes it{by_hand}"
    )
