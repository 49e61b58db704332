"""The variables through which a manifest tells the pod's programs what to do, and where things are."""

from __future__ import annotations

import json
import os
from pathlib import Path

RUN = "TUNESTACK_RUN"  # NAME/HASH
RECIPE = "TUNESTACK_RECIPE"  # the Recipe, as JSON
OUTPUT = "TUNESTACK_OUTPUT"  # the run folder, as a path
PATHS = "TUNESTACK_PATHS"  # JSON: each location, as the user wrote it -> its path in the pod
SCRATCH = "TUNESTACK_SCRATCH"  # local disk, shared by the ranks of one node and lost with the pod
SECRETS = "TUNESTACK_SECRETS"  # a folder with a file for each secret
GPUS = "TUNESTACK_GPUS"  # how many GPUs the pod was given


def mounted(location: str) -> Path | None:
    """Where the pod finds a location that the experiment names, if the manifest put it there."""
    path = json.loads(os.environ.get(PATHS, "{}")).get(location)
    return Path(path) if path else None
