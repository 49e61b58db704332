"""Implements `tunestack logs`, which prints the output of a run's ranks."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainer.errors import BadInput
from tunestack.commands.options import RunName, Where


def logs(
    run: RunName,
    env: Where = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run is over.")] = False,
) -> None:
    """Print the output of all ranks: from the pods, or from the run folder once they are gone."""
    from tunestack.runs.find import find_with_claim
    from tunestack.runs.logs import logs
    from tunestack.runs.site import RunSite

    with RunSite(Path.cwd(), env) as site:
        found = find_with_claim(site, [run], useful=lambda _: True)
        if len(found) > 1:
            raise BadInput(f"'{run}' has {len(found)} runs; name one: {', '.join(each.id for each in found)}")
        for line in logs(found[0], follow=follow):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()
