"""Implements `tunestack run`, which runs an experiment's pods on this machine."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from stacks.workspace import Workspace
from trainer.errors import EXIT_INTERRUPTED, BadInput
from tunestack.commands.options import ExperimentName, Overrides, require_train_extra
from tunestack.local.paths import run_folder
from tunestack.local.rehearsal import rehearse, require_current_ancestors, run_first, unfinished_ancestors
from tunestack.runs.local_results import closing_lines


def run(
    experiment: ExperimentName,
    as_env: Annotated[str | None, typer.Option(metavar="E", help="Run the pods that E would get.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder; for a sweep, the folder that holds them."),
    ] = None,
    overrides: Overrides = None,
    python: Annotated[str | None, typer.Option(metavar="PATH", help="The Python that runs a script.")] = None,
    ssh: Annotated[
        bool, typer.Option("--ssh", help="Start MPI ranks through a real sshd on loopback.")
    ] = False,
) -> None:
    """Run an experiment's pods on this machine, and print the run folder's path."""
    workspace = Workspace(Path.cwd())
    runs = workspace.experiment(experiment, overrides or (), as_env)
    target = workspace.target(as_env) if as_env else None
    for each in runs:
        settings = each.experiment
        if settings.compute.runtime == "torchtune":
            raise BadInput("torchtune runs only on a cluster; to try the experiment here, use runtime: torch")
        if settings.uses_trainer:
            require_train_extra()
        if python and settings.uses_trainer:
            raise BadInput("--python is for an experiment with a script; leave it out")
    interpreter = shutil.which(python) if python else sys.executable
    if not interpreter:
        raise BadInput(f"--python: there is no program '{python}'")
    require_current_ancestors(runs)
    ancestors = unfinished_ancestors(workspace, runs, as_env)
    if any(each.experiment.uses_trainer for each in ancestors):
        require_train_extra()
    if code := run_first(ancestors, target, ssh):
        raise typer.Exit(code)

    failure, folders = 0, []
    for each in runs:
        folder = output / each.hash if output and each.swept else output or run_folder(each)
        print(each.id, *(f"{key}={value}" for key, value in each.swept.items()), file=sys.stderr)
        code = rehearse(each, folder, target, python=str(Path(interpreter).absolute()), real_ssh=ssh)
        if code == EXIT_INTERRUPTED:
            print("Interrupted. The same command continues the run.", file=sys.stderr)
            raise typer.Exit(code)
        if code == 0:
            print(folder)
        failure = failure or code
        folders.append((each, folder))
    for line in closing_lines(folders):
        print(line, file=sys.stderr)
    raise typer.Exit(failure)
