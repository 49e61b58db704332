"""Builds all Kubernetes objects of a run, by its workload kind."""

import json
from collections.abc import Callable
from dataclasses import asdict

from stacks.config.experiment import Kind
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads import job, jobset, mpijob, trainjob
from stacks.workloads.mounted_source import LAUNCHER
from stacks.workloads.workload import Manifest, Workload, release_name
from trainer.supervisor.objects import ACCEPTS_WORSE, KUEUE_QUEUE_LABEL, QUEUE, WAITS_FOR, AwaitedRun

KINDS: dict[Kind, Callable[[Workload], list[Manifest]]] = {
    "job": job.manifests,
    "jobset": jobset.manifests,
    "mpijob": mpijob.manifests,
    "trainjob": trainjob.manifests,
}
# Kueue admits nothing from a queue that doesn't exist. Without the label, it might assign a default queue.
NO_QUEUE = "tunestack-waiting-for-parent"


def manifests(target: Target, run: Run) -> list[Manifest]:
    """Returns the run's objects. The workload comes last, after what it needs."""
    workload = Workload(target, run)
    objects = KINDS[workload.kind](workload)
    if workload.has_foreign_image:
        objects.insert(0, workload.manifest("v1", "ConfigMap", data=LAUNCHER.config_map_data()))
    if run.parents:
        _hold(objects[-1], run)
    return objects


def _hold(workload: Manifest, run: Run) -> None:
    """Suspends the workload, and notes on it what it waits for and which queue it then joins."""
    labels, annotations = (workload["metadata"][key] for key in ("labels", "annotations"))
    awaited = [
        AwaitedRun(each.id, release_name(each.id), each.experiment.compute.attempt)
        for _, parent in run.parents
        for each in parent.runs
    ]
    annotations[WAITS_FOR] = json.dumps([asdict(each) for each in awaited])
    if run.experiment.accept_worse:
        annotations[ACCEPTS_WORSE] = "true"
    if KUEUE_QUEUE_LABEL in labels:
        annotations[QUEUE], labels[KUEUE_QUEUE_LABEL] = labels[KUEUE_QUEUE_LABEL], NO_QUEUE
    workload["spec"].get("runPolicy", workload["spec"])["suspend"] = True
