"""Decides whether a child goes on waiting for its parent's runs, is released, or ends.

The supervisor can't read run folders. So a run of which the cluster has no trace is taken to have finished
before a `down`, and the child's launcher, which can read them, has the last word. That a result is worse
than its start, it learns from the termination message of the parent's pod.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trainer.runs.ending import EndingNote
from trainer.supervisor import objects
from trainer.supervisor.objects import ENDED_WORSE, AwaitedRun, Manifest
from trainer.supervisor.usage import Usage

REPLACEMENT_SECONDS = 150  # for which a workload may be missing, because a deploy is replacing it


@dataclass(frozen=True)
class RunOutcomes:
    """The cluster's knowledge of which runs are active, finished or failed, by release."""

    active: set[str]
    finished: set[str]
    failures: Mapping[str, str]
    """The cause of each failure."""
    notes: Mapping[str, str]
    """What `stop` and `down` have recorded."""
    worse: Collection[str] = ()
    """The finished ones whose pods say that their result is worse than its start."""

    def ending(self, parent: AwaitedRun) -> str | None:
        """Says how a run ended, if it is known to have ended without a result."""
        if parent.release in self.failures:
            return f"failed ({self.failures[parent.release]})"
        if parent.release not in self.active | self.finished:
            note = EndingNote.read(self.notes, parent.release)
            if note.stopped >= parent.attempt:
                return "was stopped"
            if note.failed >= parent.attempt:
                return "had failed before the last `down`"
        return None


def follow(child: Usage, parents: Sequence[AwaitedRun], outcomes: RunOutcomes, now: float) -> None:
    """Updates which runs the child still waits for, and ends it if one of them won't finish."""
    for parent in parents:
        ending = outcomes.ending(parent)
        if parent.release in outcomes.active:
            child.active_parents[parent.run] = now
        elif parent.release in outcomes.finished:
            child.active_parents.pop(parent.run, None)
        elif not ending and now - child.active_parents.get(parent.run, now) >= REPLACEMENT_SECONDS:
            ending = "was deleted before it was seen to finish"
        if ending:
            child.end("failed", f"its parent {parent.run} {ending}; that run must finish first")
            return


def refuse_worse(child: Usage, parents: Sequence[AwaitedRun], outcomes: RunOutcomes) -> None:
    """Ends the child if every run of one parent is worse than its start, and so the best one too."""
    seen = {parent.run for parent in parents if parent.release in outcomes.worse}
    child.worse_parents = sorted(seen.union(child.worse_parents))
    experiments: dict[str, list[str]] = {}
    for parent in parents:
        experiments.setdefault(parent.run.partition("/")[0], []).append(parent.run)
    for name, runs in experiments.items():
        if set(runs) <= set(child.worse_parents):
            which = f"its parent {runs[0]}" if len(runs) == 1 else f"every run of its parent {name}"
            fix = f"`tunestack status {name}` says why; improve it, or set accept_worse: true"
            child.end("bad input", f"{which} is worse than its start; {fix}")
            return


def ended_worse(pods: Sequence[Manifest]) -> bool:
    containers = (each for pod in pods for each in pod["status"].get("containerStatuses", []))
    return any(each["state"].get("terminated", {}).get("message") == ENDED_WORSE for each in containers)


def accepts_worse(workload: Manifest) -> bool:
    return objects.ACCEPTS_WORSE in workload["metadata"]["annotations"]


def cause_of_failure(workload: Manifest) -> str:
    """Returns the controller's words. The pods' own may quote rows, and the planner can read our records."""
    return str(objects.conditions(workload)["Failed"].get("message") or "its controller gave no reason")[:400]


def release(workload: Manifest) -> Manifest:
    """Returns the patch that lets a child start. With Kueue it joins its queue, and Kueue resumes it."""
    metadata = {"uid": workload["metadata"]["uid"], "annotations": {objects.WAITS_FOR: None}}
    if queue := workload["metadata"]["annotations"].get(objects.QUEUE):
        return {"metadata": metadata | {"labels": {objects.KUEUE_QUEUE_LABEL: queue}}}
    return {"metadata": metadata} | objects.suspension(workload, False)
