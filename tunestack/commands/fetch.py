"""Implements `tunestack fetch`, which copies a run's folder to this machine."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.runs.folder import run_path
from tunestack.commands.options import EnvironmentName, RunName


def fetch(
    run: RunName,
    env: EnvironmentName,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="In place of runs/NAME/HASH; for a sweep, the folder that holds them."
        ),
    ] = None,
    checkpoints: Annotated[bool, typer.Option("--checkpoints", help="Fetch these too.")] = False,
) -> None:
    """Copy a run's folder from the bucket or the claim to this machine, and print its path."""
    from tunestack.runs.fetch import RunDownload
    from tunestack.runs.find import find_with_claim
    from tunestack.runs.site import RunSite

    with RunSite(Path.cwd(), env, ask_cluster=False) as site:
        runs, fetches = find_with_claim(site, [run]), []
        for found in runs:
            if found.id not in site.stored and any(other.id in site.stored for other in runs):
                typer.echo(f"{found.id} has written nothing yet.", err=True)
                continue
            folder = output / Path(found.id).name if output and len(runs) > 1 else output
            fetches.append(RunDownload(found, folder or Path(run_path(found.id)), checkpoints=checkpoints))
        for each in fetches:
            each.run()
            print(each.target)
