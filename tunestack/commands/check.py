"""Implements `tunestack check`, which validates the workspace and forecasts each run."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from stacks.config.catalog import catalog
from stacks.config.run import Run
from stacks.workloads.serving.fit import ServerFit
from stacks.workloads.serving.server import Server, servers_of
from stacks.workloads.workload import Workload
from stacks.workspace import Workspace
from trainer.errors import BadInput, Problem
from trainer.spec.training import chosen_keys
from tunestack.commands.options import Json

if TYPE_CHECKING:
    from tunestack.plan.forecast.run import Forecast


def check(
    env: Annotated[str | None, typer.Option(metavar="E", help="Check only this environment.")] = None,
    as_json: Json = False,
    offline: Annotated[
        bool, typer.Option("--offline", help="Don't ask the hub or a bucket for a model's size.")
    ] = False,
) -> None:
    """Validate the workspace, and forecast each run's memory, time and cost."""
    try:
        workspace = Workspace.load(Path.cwd(), env)
    except BadInput as error:
        if as_json:
            print(json.dumps({"errors": [asdict(problem) for problem in error.problems]}))
        raise

    from tunestack.plan.forecast import diagnosis
    from tunestack.plan.forecast.models import ModelFinder, wrong_targets
    from tunestack.plan.forecast.run import Forecast, local_work

    models = ModelFinder(offline=offline, runs=workspace.runs())
    forecasts: list[Forecast] = []
    warnings: list[Problem] = []
    servers = [
        each for name in workspace.environments for each in servers_of(workspace.target(name), workspace.root)
    ]
    for name in workspace.environments:
        target = workspace.target(name)
        found = [Forecast.of(Workload(target, run), models) for run in workspace.runs(name)]
        warnings += diagnosis.warnings(target, found)
        forecasts += found
    local = [run for run in workspace.runs() if not (env or run.experiment.environments)]
    errors = diagnosis.refusals(forecasts)
    warnings += diagnosis.unranked(local)
    chosen: dict[str, dict[str, float]] = {}
    for run in local:
        try:
            if work := local_work(run, models):
                chosen[run.id] = work.chosen
                warnings += work.warnings
        except BadInput as error:
            errors += error.problems
    errors += [problem for run in local for problem in wrong_targets(run, models)]
    warnings, errors = list(dict.fromkeys(warnings)), list(dict.fromkeys(errors))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        report = {
            "errors": [asdict(error) for error in errors],
            "warnings": [asdict(warning) for warning in warnings],
            "price_date": str(catalog().price_date),
            "runs": [
                *map(Forecast.as_json, forecasts),
                *({"run": run.id, "environment": None} for run in local),
            ],
            "servers": list(map(_server_facts, servers)),
        }
        print(json.dumps(report))
    else:
        _show_servers(servers)
        _show(forecasts, local, chosen)
    if errors:
        raise BadInput(*errors)


def _server_facts(server: Server) -> dict[str, object]:
    fit = ServerFit(server)
    return {
        "server": server.name,
        "environment": server.target.name,
        "model": server.model.pin,
        "pool": server.pool.name,
        "replicas": server.settings.replicas,
        "device_bytes": {"needed": round(fit.needed), "available": round(fit.available)},
        "max_length": server.max_length,
        "cached_tokens": fit.cached_tokens,
        "rollout_pauses": server.pauses,
        "usd_per_month": server.usd_per_month,
    }


def _show_servers(servers: list[Server]) -> None:
    from tunestack.plan.forecast import words

    for server in servers:
        print(
            f"{server.name} in {server.target.name}: {server.model.pin} "
            f"on {server.pool.name} ({words.replicas(server)})"
        )
        print(f"  Fit     {ServerFit(server)}, with {words.cache(server)}")
        print(f"  Cost    at most {words.usd(server.usd_per_month)} a month", end="\n\n")


def _show(forecasts: "list[Forecast]", local: list[Run], chosen: dict[str, dict[str, float]]) -> None:
    from tunestack.plan.forecast import words

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for forecast in forecasts:
        workload = forecast.workload
        place = f" in {workload.target.name}: {workload.kind} on {workload.pool} ({words.hardware(workload)})"
        console.print(Text.assemble((workload.run.id, "bold"), place))
        for label, text in words.details(forecast):
            console.print(Text.assemble((f"  {label:8}", "dim"), text))
        console.print()
    if forecasts:
        total = words.total_ceiling(forecasts)
        console.print(
            words.NO_PRICE if total == words.UNKNOWN else f"In all, at most {total}. {words.prices()}"
        )
    if downloads := words.downloads(forecasts):
        console.print(downloads)
    for run in local:
        console.print(f"{run.id}: local only; add `environments` to deploy it, and for a forecast")
        if chosen.get(run.id):
            console.print(Text.assemble((f"  {'Chosen':8}", "dim"), chosen_keys(chosen[run.id])))
