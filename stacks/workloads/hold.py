"""Holds a child's workload back, without pods or quota, until the supervisor releases it."""

import json
from collections.abc import Iterable
from dataclasses import asdict

from stacks.config.run import Run
from stacks.workloads.workload import Manifest, release_name
from trainer.supervisor.objects import ACCEPTS_WORSE, KUEUE_QUEUE_LABEL, QUEUE, WAITS_FOR
from trainer.supervisor.parents import Awaited

# Kueue admits nothing from a queue that doesn't exist. Without the label, it might assign a default queue.
NO_QUEUE = "tunestack-waiting-for-parent"


def hold(workload: Manifest, parents: Iterable[Run], accept_worse: bool) -> None:
    """Suspends the workload, and notes on it what it waits for and which queue it then joins."""
    labels, annotations = (workload["metadata"][key] for key in ("labels", "annotations"))
    awaited = [Awaited(run.id, release_name(run), run.experiment.compute.attempt) for run in parents]
    annotations[WAITS_FOR] = json.dumps([asdict(each) for each in awaited])
    if accept_worse:
        annotations[ACCEPTS_WORSE] = "true"
    if KUEUE_QUEUE_LABEL in labels:
        annotations[QUEUE], labels[KUEUE_QUEUE_LABEL] = labels[KUEUE_QUEUE_LABEL], NO_QUEUE
    workload["spec"].get("runPolicy", workload["spec"])["suspend"] = True
