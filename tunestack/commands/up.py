"""Implements `tunestack up`, which creates or updates an environment and starts its runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stacks.workspace import Workspace
from tunestack.commands.options import EnvironmentName


def up(
    env: EnvironmentName,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    interrupt: Annotated[
        bool, typer.Option("--interrupt", help="Go ahead even if an active run is stopped.")
    ] = False,
    retrain: Annotated[
        bool, typer.Option("--retrain", help="Train a run anew whose id changed only by a stated default.")
    ] = False,
    if_up: Annotated[bool, typer.Option("--if-up", help="Do nothing if the environment is down.")] = False,
    no_forecast: Annotated[
        bool, typer.Option("--no-forecast", help="Start runs even if the forecast refuses them.")
    ] = False,
    no_doctor: Annotated[
        bool, typer.Option("--no-doctor", help="Don't ask first what would stop the runs.")
    ] = False,
) -> None:
    """Create or update an environment, and start its runs. After a failure, run it again."""
    root = Path.cwd()
    workspace = Workspace.load(root, only=env)
    target = workspace.target(env)

    from tunestack.deploy.up import is_up, up
    from tunestack.plan.doctor.examine import preflight
    from tunestack.plan.forecast.run import ceilings_in, forecasts_in
    from tunestack.runs.retraining import refuse_retraining

    if if_up and not is_up(root, target):
        print(f"{env} is down, and stays down.")
        return
    runs = workspace.runs(env)
    forecasts = ceilings_in(target, runs) if no_forecast else forecasts_in(target, runs)
    checks = tuple if no_doctor else partial(preflight, target, runs)
    guard = None if retrain else partial(refuse_retraining, target, runs)
    changed = up(
        root, target, forecasts, yes=yes, interrupt=interrupt, check_deployed=guard, preflight=checks
    )
    print(f"{env} is up." if changed else f"{env} is up. No changes.")
