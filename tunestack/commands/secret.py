"""Implements `tunestack secret set`, which gives one of an environment's secrets its value."""

from pathlib import Path
from typing import Annotated

import typer

from stacks.workspace import Workspace
from trainer.errors import BadInput, suggest
from tunestack.commands.options import EnvironmentName

secret = typer.Typer(help="Give the environment's secrets their values.", no_args_is_help=True)


@secret.command("set")
def set_value(
    name: Annotated[str, typer.Argument(metavar="NAME", help="One of the environment's `secrets`.")],
    env: EnvironmentName,
) -> None:
    """Set a secret, from a hidden prompt or standard input. Pods that start from now on get the new value."""
    target = Workspace(Path.cwd()).target(env)
    if "=" in name:
        raise BadInput("give only the secret's name; its value is read from a prompt or standard input")
    if name not in target.environment.secrets:
        raise BadInput(
            f"'{name}' isn't among the secrets of {env}; {suggest(name, target.environment.secrets)}"
        )

    from stacks.cloud import secrets

    secrets.store(target, name, secrets.read_value(name))
    print(f"{name} is set in {env}.")
