"""Implements `tunestack logs`, which prints the output of a run's ranks."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tunestack.commands.options import RunName, Where


def logs(
    run: RunName,
    env: Where = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run is over.")] = False,
) -> None:
    """Print the output of all ranks: from the pods, or from the run folder once they are gone."""
    from tunestack.runs.find import RunFinder
    from tunestack.runs.logs import logs

    with RunFinder(Path.cwd(), env) as place:
        for line in logs(place.only(run, place.find_with_claim([run], useful=lambda _: True)), follow=follow):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
