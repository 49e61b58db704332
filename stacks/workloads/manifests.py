"""Builds all Kubernetes objects of a run, by its workload kind."""

from collections.abc import Callable

from stacks.config.experiment import Kind
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads import job, jobset, launcher_source, mpijob, trainjob
from stacks.workloads.hold import hold
from stacks.workloads.workload import Manifest, Workload

KINDS: dict[Kind, Callable[[Workload], list[Manifest]]] = {
    "job": job.manifests,
    "jobset": jobset.manifests,
    "mpijob": mpijob.manifests,
    "trainjob": trainjob.manifests,
}


def manifests(target: Target, run: Run) -> list[Manifest]:
    """Returns the run's objects. The workload comes last, after what it needs."""
    workload = Workload(target, run)
    needs = [launcher_source.config_map(workload)] if launcher_source.needed(workload) else []
    objects = needs + KINDS[workload.kind](workload)
    if run.parents:
        hold(
            objects[-1],
            (each for _, parent in run.parents for each in parent.runs),
            run.experiment.accept_worse,
        )
    return objects


def revision(target: Target, run: Run) -> str:
    """Returns a digest of the user's settings and the attempt, which no release of ours changes."""
    return Workload(target, run).revision
