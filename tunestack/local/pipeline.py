"""Runs on this machine the unfinished runs that an experiment starts from, and checks the finished ones."""

import os
import sys
from collections.abc import Sequence

from stacks.config.run import Run
from stacks.workspace import Workspace
from trainer.location import Location
from trainer.runs.folder import RUN_JSON, Description, RunFolder
from trainer.runs.integrity import require_same_inputs
from trainer.runs.record import RunRecord
from trainer.runs.schema import DESCRIPTION
from tunestack.local.paths import WorkspaceMounts, run_folder
from tunestack.local.rehearsal import rehearse


def unfinished_ancestors(workspace: Workspace, runs: Sequence[Run], environment: str | None) -> list[Run]:
    """Returns what must run first, parents before their children, checked against `environment` if given."""
    ancestors = {each.id: each for run in runs for each in run.ancestors}
    unfinished = [run for run in ancestors.values() if not RunFolder(run_folder(run)).finished]
    for name in dict.fromkeys(run.name for run in unfinished) if environment else ():
        workspace.experiment(name, (), environment)
    return unfinished


def run_first(workspace: Workspace, ancestors: Sequence[Run], environment: str | None, real_ssh: bool) -> int:
    """Runs each in its usual folder, and returns the exit code of the first that doesn't finish, or 0."""
    target = workspace.target(environment) if environment else None
    for run in ancestors:
        print(" ".join(filter(None, ["First its parent,", run.id, run.swept_text])), file=sys.stderr)
        if code := rehearse(run, run_folder(run), target, real_ssh=real_ssh):
            print(f"The parent {run.id} didn't finish, so nothing starts from it.", file=sys.stderr)
            return code
    return 0


def require_current_ancestors(runs: Sequence[Run]) -> None:
    """Refuses one whose remote data has changed. The child itself checks its parent's model."""
    ancestors = {each.id: each for run in runs for each in run.ancestors}
    for run in ancestors.values():
        if (folder := RunFolder(run_folder(run), run.id)).finished:
            description = Description(RunRecord.at(folder.path).checked(RUN_JSON, DESCRIPTION))
            remote = [each for each in description.inputs if Location.parse(each[1]).can_change]
            require_same_inputs(folder, remote, WorkspaceMounts(run.root).path_of, os.environ)
