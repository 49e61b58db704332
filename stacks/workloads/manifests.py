"""A run as the objects of one Helm release."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable

from stacks.config.experiment import Kind
from stacks.config.run import Run
from stacks.workloads import job, jobset, launcher_source, mpijob, trainjob
from stacks.workloads.target import Target
from stacks.workloads.workload import Manifest, Workload

KINDS: dict[Kind, Callable[[Workload], list[Manifest]]] = {
    "job": job.manifests,
    "jobset": jobset.manifests,
    "mpijob": mpijob.manifests,
    "trainjob": trainjob.manifests,
}


def manifests(target: Target, run: Run) -> list[Manifest]:
    """The workload comes last, after what it needs."""
    workload = Workload(target, run)
    needs = [launcher_source.config_map(workload)] if launcher_source.needed(workload) else []
    return needs + KINDS[workload.kind](workload)


def revision(target: Target, run: Run) -> str:
    """Changes when the run must be replaced. A new build of our image, or of the launcher, isn't a reason."""
    workload = Workload(target, run)
    text = json.dumps(KINDS[workload.kind](workload), sort_keys=True)
    text = text.replace(json.dumps(launcher_source.volume(workload), sort_keys=True), "")
    for gpu in (True, False):
        text = text.replace(json.dumps(target.image(gpu)), "")
    return hashlib.sha256(text.encode()).hexdigest()[:16]
