"""Implements `tunestack cost`, which adds up a month of an environment's runs and servers."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from tunestack.commands.options import EnvironmentName, Json
from tunestack.runs import cost_records, cost_table
from tunestack.runs.cost import Month, add_up
from tunestack.runs.site import RunSite


def cost(
    env: EnvironmentName,
    month: Annotated[str | None, typer.Option(metavar="YYYY-MM", help="In UTC; omitted: this one.")] = None,
    as_json: Json = False,
) -> None:
    """Add up what runs and servers cost in a month, from their own records, at the prices of the time."""
    chosen = Month.parse(time.strftime("%Y-%m", time.gmtime()) if month is None else month)
    with RunSite(Path.cwd(), env) as site:
        total = add_up(cost_records.read(site), chosen)
    print(json.dumps(cost_table.as_json(total, env), indent=2) if as_json else cost_table.table(total, env))
