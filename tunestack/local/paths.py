"""What stands in, on this machine, for the storage that a pod has mounted."""

from __future__ import annotations

from pathlib import Path

from stacks.config.run import Run
from trainer.errors import BadInput


def run_folder(run: Run) -> Path:
    return run.root / "runs" / run.name / run.hash


def local_paths(run: Run) -> dict[str, str]:
    """The value of TUNESTACK_PATHS here. The workspace's `nfs/` folder stands in for the NFS share."""
    paths = {location: found.path for location, found in run.inputs.items()}
    for location in run.locations:
        scheme, _, rest = location.partition("://")
        if scheme == "nfs":
            paths[location] = run.root / "nfs" / rest
        elif scheme == "run":
            paths[location] = run.root / "runs" / rest / "model"
    missing = [
        f"{location} is read from {path} on this machine, which doesn't exist; put a copy there"
        for location, path in paths.items()
        if not path.exists()
    ]
    if missing:
        raise BadInput(*missing)
    return {location: str(path) for location, path in paths.items()}
