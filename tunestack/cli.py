"""The `tunestack` program."""

import sys

import typer

from stacks.toolchain import InstallFailed
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput
from tunestack.commands.check import check
from tunestack.commands.data import data
from tunestack.commands.import_ import import_
from tunestack.commands.render import render
from tunestack.commands.run import run

app = typer.Typer(
    help="Fine-tune language models on GKE. Commands read the workspace in the current folder.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (check, data, render, run, import_):
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    try:
        app(prog_name="tunestack")
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except InstallFailed as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_FAILED)
