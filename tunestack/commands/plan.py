from pathlib import Path
from typing import Annotated

import typer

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
    from stacks.config.workspace import Workspace
    from stacks.workloads.target import Target

    root = Path.cwd()
    target = Target(env, Workspace.load(root, only=env).environment(env))

    from tunestack.deploy import review, state
    from tunestack.deploy.terraform import synthesized
    from tunestack.deploy.up import look_ahead

    if not offline and state.stranded(root, target):
        raise BadInput(f"the state of {env} is still in the workspace; `up` moves it into the state bucket")
    offline = offline or state.bucket_is_missing(target)
    with synthesized(root, target, "offline" if offline else "deploy") as stacks:
        plans, interrupted = (
            (review.plan_all(stacks, new=True), {}) if offline else look_ahead(target, stacks)
        )
    print(review.summary(target, plans, interrupted))
    if offline:
        print(OFFLINE_NOTE)
