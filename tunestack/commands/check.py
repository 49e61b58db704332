"""`tunestack check`"""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stacks.config.workspace import Workspace
from stacks.workloads import checks
from stacks.workloads.target import Target
from stacks.workloads.workload import Workload
from trainer.errors import BadInput, Problem
from tunestack.commands.options import Json


def check(
    env: Annotated[str | None, typer.Option(metavar="E", help="Check only this environment.")] = None,
    as_json: Json = False,
) -> None:
    """Validate the workspace, and list its runs."""
    try:
        workspace = Workspace.load(Path.cwd(), env)
    except BadInput as error:
        if as_json:
            print(json.dumps({"errors": [asdict(problem) for problem in error.problems]}))
        raise
    runs: list[dict[str, Any]] = []
    warnings: list[Problem] = []
    for name, environment in workspace.environments.items():
        target = Target(name, environment)
        warnings += [replace(found, file=f"environment {name}") for found in environment.warnings()]
        for run in workspace.runs(name):
            warnings += [
                replace(found, file=f"experiment {run.name}") for found in checks.warnings(target, run)
            ]
            runs.append(_describe(Workload(target, run)))
    if not env:
        runs += [
            {"run": run.id, "environment": None}
            for run in workspace.runs()
            if not run.experiment.environments
        ]
    warnings = list(dict.fromkeys(warnings))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print(json.dumps({"errors": [], "warnings": [asdict(found) for found in warnings], "runs": runs}))
        return
    table = Table("Run", "Environment", "Kind", "Pool", "Nodes", box=None, pad_edge=False)
    for row in runs:
        cells = [row["environment"] or "local only", *(row.get(key, "") for key in ("kind", "pool", "nodes"))]
        table.add_row(*(Text(str(cell)) for cell in (row["run"], *cells)))
    Console().print(table)


def _describe(workload: Workload) -> dict[str, Any]:
    return {
        "run": workload.run.id,
        "environment": workload.target.name,
        "kind": workload.kind,
        "pool": workload.pool,
        "nodes": workload.compute.nodes,
        "processes_per_node": workload.processes,
        "swept": workload.run.swept,
    }
