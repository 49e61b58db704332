"""Implements the commands on runs that have started: `status`, `logs`, `stop`, `fetch` and `report`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput, Problem
from trainer.runs.folder import run_path
from tunestack.commands.options import RUN_HELP, EnvironmentName, Json, RunName, RunNames, Where
from tunestack.plan.review.spans import code
from tunestack.runs.find import find, find_with_claim
from tunestack.runs.site import RunSite
from tunestack.runs.status import needs_folder
from tunestack.runs.sweeps import Overview, overview
from tunestack.runs.table import markdown, table
from tunestack.runs.until_ended import exit_code, until_ended

if TYPE_CHECKING:
    from tunestack.servers.status import ServerStatus


def status(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help=f"{RUN_HELP} Or a server's. Omitted: all.")
    ] = None,
    env: Where = None,
    as_json: Json = False,
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the results as a table for a pull request.")
    ] = False,
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Wait until runs and rollouts have ended; exit 0 only if all succeeded."),
    ] = False,
) -> None:
    """Show each run's state, progress, results, verdict and cost, and why it waits. Also servers."""
    if as_json and as_markdown:
        raise BadInput("--json and --markdown are two formats; choose one")
    with RunSite(Path.cwd(), env) as site:
        served = [name for name in runs or () if _is_server(site, name)]
        names = [
            name for name in runs or () if name not in served or name in site.workspace.experiment_names()
        ]
        shown = _run_overview(site, names, wait) if names or not served else Overview([], [], [])
    servers = []
    if site.target and (served or not runs):
        from tunestack.servers import status as of_servers

        target = site.target
        servers = (
            of_servers.until_settled(target, served)
            if wait
            else of_servers.statuses(target, site.cluster, served)
        )
    if env and not site.cluster:
        typer.echo(f"{env} is down; this is what its bucket says.", err=True)
    if not wait and site.cluster and any(live.active for live in site.deployed.values()):
        from tunestack.runs.live import supervisor_warning

        if message := supervisor_warning(site.cluster):
            typer.echo(f"warning: {message}", err=True)
    if as_json:
        print(json.dumps([*map(asdict, shown.statuses), *map(asdict, servers)], indent=2))
    elif not (shown.statuses or servers):
        print(
            f"{env} has no runs." if env else "There are no runs under runs/; --env looks in an environment."
        )
    else:
        print(*_tables(shown, servers, as_markdown), sep="\n\n")
    shown.require_undamaged()
    if wait:
        states = {now.state for now in servers}
        undeployed = EXIT_BAD_INPUT if "not deployed" in states else 0
        raise typer.Exit(EXIT_FAILED if "failed" in states else exit_code(shown) or undeployed)


def _is_server(site: RunSite, name: str) -> bool:
    if not site.target or "/" in name:
        return False
    return name in site.target.environment.serve or bool(site.cluster and name in site.cluster.servers())


def _run_overview(site: RunSite, names: list[str], wait: bool) -> Overview:
    if not wait:
        return overview(find_with_claim(site, names, useful=needs_folder))
    target = site.target
    if (
        target
        and target.environment.serve
        and not (names or find_with_claim(site, (), useful=lambda _: False))
    ):
        return Overview([], [], [])
    site.close()
    return until_ended(Path.cwd(), target.name if target else None, names)


def _tables(shown: Overview, servers: "list[ServerStatus]", as_markdown: bool) -> Iterator[str]:
    if shown.statuses:
        yield (
            markdown(shown.statuses, shown.sweeps, code)
            if as_markdown
            else table(shown.statuses, shown.sweeps)
        )
    if servers:
        from tunestack.servers import status as of_servers

        yield of_servers.markdown(servers, code) if as_markdown else of_servers.table(servers)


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
    run: Annotated[str, typer.Argument(metavar="RUN", help=f"{RUN_HELP} Or a server's.")],
    env: Where = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run is over.")] = False,
) -> None:
    """Print the output of a run's ranks, from the pods or else the run folder; or of a server's replicas."""
    with RunSite(Path.cwd(), env) as site:
        for line in (_server_lines if _is_server(site, run) else _run_lines)(site, run, follow):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()


def _run_lines(site: RunSite, run: str, follow: bool) -> Iterator[bytes]:
    from tunestack.runs.logs import logs

    found = find_with_claim(site, [run], useful=lambda _: True)
    if len(found) > 1:
        raise BadInput(f"'{run}' has {len(found)} runs; name one: {', '.join(each.id for each in found)}")
    return logs(found[0], follow=follow)


def _server_lines(site: RunSite, name: str, follow: bool) -> Iterator[bytes]:
    from tunestack.runs.pod_logs import PodLogs
    from tunestack.servers.live import LiveServer

    assert site.target
    live = LiveServer.named(site.cluster, name, site.target.name)
    if name in site.workspace.experiment_names():
        typer.echo(f"This is the server {name}. For the experiment's run, write {name}/HASH.", err=True)
    if failure := live.rollout.undone:
        why = f"{failure.cause}\n{failure.last_words}".strip()
        typer.echo(f"Its last rollout was undone, and that replica is gone: {why}", err=True)
    return PodLogs(live).lines(follow=follow)


def stop(runs: RunNames, env: EnvironmentName) -> None:
    """Let a run's ranks save, and end it. It stays stopped until compute.attempt is raised."""
    found = find(RunSite(Path.cwd(), env), runs)

    from tunestack.runs.stop import stop

    for outcome in stop(found):
        print(outcome)
