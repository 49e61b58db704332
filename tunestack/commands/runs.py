"""Implements the commands on runs that have started: `status`, `logs`, `stop`, `fetch` and `report`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from trainer.errors import BadInput, Problem
from trainer.runs.folder import run_path
from tunestack.commands.options import RUN_HELP, EnvironmentName, Json, RunName, RunNames, Where
from tunestack.runs.find import find, find_with_claim
from tunestack.runs.site import RunSite
from tunestack.runs.status import needs_folder
from tunestack.runs.sweeps import overview
from tunestack.runs.table import markdown, table
from tunestack.runs.until_ended import exit_code, until_ended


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
    if as_json and as_markdown:
        raise BadInput("--json and --markdown are two formats; choose one")
    if wait:
        shown = until_ended(Path.cwd(), env, runs or ())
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
        raise typer.Exit(exit_code(shown))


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


def report(
    runs: RunNames,
    env: Where = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("report.html"),
) -> None:
    """Write one self-contained HTML page that compares runs, and print its path."""
    from tunestack.results.report.page import page

    if output.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--output: '{output}' isn't a page's name; end it in .html")
    with RunSite(Path.cwd(), env, ask_cluster=False) as site:
        shown = overview(find_with_claim(site, runs), whole=True)
        html = page(shown)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(html, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInput(Problem(f"{error.strerror}; choose another --output", file=str(output))) from None
    print(output)
    shown.require_undamaged()


def logs(
    run: RunName,
    env: Where = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run is over.")] = False,
) -> None:
    """Print the output of all ranks: from the pods, or from the run folder once they are gone."""
    from tunestack.runs.logs import logs

    with RunSite(Path.cwd(), env) as site:
        found = find_with_claim(site, [run], useful=lambda _: True)
        if len(found) > 1:
            raise BadInput(f"'{run}' has {len(found)} runs; name one: {', '.join(each.id for each in found)}")
        for line in logs(found[0], follow=follow):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()


def stop(runs: RunNames, env: EnvironmentName) -> None:
    """Let a run's ranks save, and end it. It stays stopped until compute.attempt is raised."""
    found = find(RunSite(Path.cwd(), env), runs)

    from tunestack.runs.stop import stop

    for outcome in stop(found):
        print(outcome)
