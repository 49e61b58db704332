"""Implements `tunestack plan`, which prints a review of what `up` would change."""

from pathlib import Path
from typing import Annotated

import typer

from stacks.workspace import Workspace
from trainer.errors import BadInput
from tunestack.commands.options import EnvironmentName

OFFLINE_NOTE = (
    "Planned offline, as a new environment. An empty chart stood in for each operator's, "
    "because planning the real one needs its registry."
)


def plan(
    env: EnvironmentName,
    offline: Annotated[
        bool, typer.Option("--offline", help="Plan it as a new environment, with no credentials or network.")
    ] = False,
) -> None:
    """Show what `up` would change, from Terraform's plan of every stack, as Markdown."""
    root = Path.cwd()
    workspace = Workspace.load(root, only=env)
    target, runs = workspace.target(env), workspace.runs(env)

    from tunestack.deploy import state
    from tunestack.deploy.planning import plan_all
    from tunestack.deploy.up import look_ahead
    from tunestack.plan.doctor.examine import examine
    from tunestack.plan.forecast.diagnosis import refusals
    from tunestack.plan.forecast.run import forecasts_in
    from tunestack.plan.review.markdown import Review
    from tunestack.terraform import synthesized

    if not offline and state.stranded(root, target):
        raise BadInput(f"the state of {env} is still in the workspace; `up` moves it into the state bucket")
    forecasts = forecasts_in(target, runs, offline=offline)
    findings = [] if offline else examine(target, runs, permissions=False)
    offline = offline or state.bucket_is_missing(target)
    with synthesized(root, target, "offline" if offline else "deploy") as stacks:
        plans, interrupted = (plan_all(stacks, new=True), {}) if offline else look_ahead(target, stacks)
    review = Review(target, plans, interrupted, forecasts, findings)
    print(review.markdown())
    if offline:
        print(OFFLINE_NOTE)
    if refused := refusals(review.starting):
        raise BadInput(*refused)
