"""Checks the finished runs that an experiment starts from, since `run` doesn't start those again."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from stacks.config.run import Run
from trainer.fingerprints import REMOTE
from trainer.launch.finished import recorded_inputs, require_same_inputs
from trainer.run_folder import RUN_JSON, RunFolder, read_checked
from trainer.run_schema import DESCRIPTION
from tunestack.local.paths import run_folder


def require_current_ancestors(runs: Sequence[Run]) -> None:
    """Refuses one whose remote data has changed. The child itself checks its parent's model."""
    ancestors = {each.id: each for run in runs for each in run.ancestors}
    for run in ancestors.values():
        if (folder := RunFolder(run_folder(run), run.id)).finished:
            description = read_checked(folder.path / RUN_JSON, DESCRIPTION)
            remote = [each for each in recorded_inputs(description) if each[1].startswith(REMOTE)]
            require_same_inputs(folder, remote, partial(_on_the_share, run.root), os.environ)


def _on_the_share(root: Path, location: str) -> Path | None:
    return root / "nfs" / location.removeprefix("nfs://") if location.startswith("nfs://") else None
