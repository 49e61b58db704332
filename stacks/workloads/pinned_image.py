"""Builds the pod's command, which first checks that a pinned trainer image isn't too old for the run."""

import json
from pathlib import Path

from stacks.workloads.workload import Workload
from trainer.launch import parent, requirements
from trainer.launch.options import Options
from trainer.recipe import neighbours
from trainer.sources import archives

CHECK = Path(__file__).with_name("image_check.py")


def command(workload: Workload, options: Options) -> list[str]:
    """Returns the command. An MPI worker skips the check, since only its launcher can end the run."""
    if not workload.target.environment.image or options.worker:
        return ["python", "-m", "trainer.launch"]
    return ["python", "-c", CHECK.read_text("utf-8"), json.dumps(_needs(workload))]


def _needs(workload: Workload) -> dict[str, str]:
    """Returns the keys that an older image would take and not act on, each with the module that acts on it.

    A new key or value of the recipe needs no entry here, since the image's trainer is asked about those.
    """
    run, needs = workload.run, {}
    if run.experiment.requirements:
        needs["requirements"] = requirements.__name__
    if run.parent and run.parent.criterion:
        needs["model (the best run of a sweep)"] = parent.__name__
    rewards = (run.inputs.get(location) for key, location in run.experiment.locations() if key == "rewards")
    if any(found and len(found.files) > 1 for found in rewards):
        needs["rewards (with the modules beside them)"] = neighbours.__name__
    if any(found.images for found in run.inputs.values()):
        needs["data (with its images)"] = archives.__name__
    elif any(found.is_packed for found in run.inputs.values()):
        needs["data (a folder of many files)"] = archives.__name__
    return needs
