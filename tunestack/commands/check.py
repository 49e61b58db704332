"""Implements `tunestack check`, which validates the workspace and forecasts each run."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from stacks.config.catalog import catalog
from stacks.config.run import Run
from stacks.workloads.workload import Workload
from stacks.workspace import Workspace
from trainer.errors import BadInput, Problem
from trainer.spec.training import chosen_keys
from tunestack.commands.options import Json

if TYPE_CHECKING:
    from tunestack.plan.forecast.models import Models
    from tunestack.plan.forecast.run import Forecast
    from tunestack.plan.forecast.work import Work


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
    from tunestack.plan.forecast.models import Models
    from tunestack.plan.forecast.run import Forecast
    from tunestack.plan.forecast.targets import wrong_targets

    models = Models(offline=offline, runs=workspace.runs())
    forecasts: list[Forecast] = []
    warnings: list[Problem] = []
    for name in workspace.environments:
        target = workspace.target(name)
        found = [Forecast.of(Workload(target, run), models) for run in workspace.runs(name)]
        warnings += diagnosis.warnings(target, found)
        forecasts += found
    local = [run for run in workspace.runs() if not (env or run.experiment.environments)]
    errors = diagnosis.refusals(forecasts)
    warnings += diagnosis.unranked(local)
    works: dict[str, Work] = {}
    for run in local:
        try:
            if work := _local_work(run, models):
                works[run.id] = work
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
            "runs": [*map(_describe, forecasts), *({"run": run.id, "environment": None} for run in local)],
        }
        print(json.dumps(report))
    else:
        _show(forecasts, local, works)
    if errors:
        raise BadInput(*errors)


def _local_work(run: Run, models: "Models") -> "Work | None":
    """Raises BadInput for what is wrong with the rows."""
    from tunestack.plan.forecast.models import NoForecast
    from tunestack.plan.forecast.work import work_of

    if not (run.experiment.uses_trainer and run.recipe):
        return None
    if any(location in run.inputs for _, location in run.recipe.data.locations()):
        with suppress(NoForecast):
            return work_of(run, run.recipe, models.of(run))
    return work_of(run, run.recipe, None)


def _describe(forecast: "Forecast") -> dict[str, Any]:
    workload = forecast.workload
    return {
        "run": workload.run.id,
        "environment": workload.target.name,
        "kind": workload.kind,
        "pool": workload.pool,
        "nodes": workload.compute.nodes,
        "processes_per_node": workload.processes,
        "swept": workload.run.swept,
        **forecast.as_json(),
    }


def _show(forecasts: "list[Forecast]", local: list[Run], works: "dict[str, Work]") -> None:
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
        if run.id in works and works[run.id].chosen:
            console.print(Text.assemble((f"  {'Chosen':8}", "dim"), chosen_keys(works[run.id].chosen)))
