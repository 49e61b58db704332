from pathlib import Path
from typing import Annotated

import typer

from tunestack.commands.options import EnvironmentName


def up(
    env: EnvironmentName,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    interrupt: Annotated[
        bool, typer.Option("--interrupt", help="Go ahead even if an active run is stopped.")
    ] = False,
) -> None:
    """Create or update an environment, and start its runs. After a failure, run it again."""
    from stacks.config.workspace import Workspace
    from stacks.workloads.target import Target

    root = Path.cwd()
    target = Target(env, Workspace.load(root, only=env).environment(env))

    from tunestack.deploy.up import up

    changed = up(root, target, yes=yes, interrupt=interrupt)
    print(f"{env} is up." if changed else f"{env} is up. No changes.")
