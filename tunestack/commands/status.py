"""Implements `tunestack status`, which shows each run's state, progress and results."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from trainer.errors import BadInput
from tunestack.commands.options import RUN_HELP, Json, Where


def status(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help=f"{RUN_HELP} Omitted: all.")
    ] = None,
    env: Where = None,
    as_json: Json = False,
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the results as a table for a pull request.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until the runs have ended; exit 0 only if all finished.")
    ] = False,
) -> None:
    """Show each run's state, progress, held-out results, verdict and cost, and why it waits. Rank sweeps."""
    from tunestack.runs.find import find_with_claim
    from tunestack.runs.site import RunSite
    from tunestack.runs.status import needs_folder
    from tunestack.runs.sweeps import overview
    from tunestack.runs.table import markdown, table
    from tunestack.runs.until_ended import exit_code, until_ended

    if as_json and as_markdown:
        raise BadInput("--json and --markdown are two formats; choose one")
    if wait:
        shown = until_ended(Path.cwd(), env, runs or (), overview)
        site = shown.runs[0].site
    else:
        with RunSite(Path.cwd(), env) as site:
            shown = overview(find_with_claim(site, runs or (), useful=needs_folder))
    if env and not site.cluster:
        typer.echo(f"{env} is down; this is what its bucket says.", err=True)
    if not wait and site.cluster and any(live.active for live in site.deployed.values()):
        from tunestack.runs.live import supervisor_warning

        if message := supervisor_warning(site.cluster):
            typer.echo(f"warning: {message}", err=True)
    if as_json:
        print(json.dumps([asdict(each) for each in shown.statuses], indent=2))
    elif not shown.statuses:
        print(
            f"{env} has no runs." if env else "There are no runs under runs/; --env looks in an environment."
        )
    elif as_markdown:
        from tunestack.plan.review.markdown import code

        print(markdown(shown.statuses, shown.sweeps, code))
    else:
        print(table(shown.statuses, shown.sweeps))
    shown.require_undamaged()
    if wait:
        raise typer.Exit(exit_code(list(zip(shown.runs, (now.state for now in shown.statuses), strict=True))))
