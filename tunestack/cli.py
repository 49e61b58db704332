"""Registers the commands of the `tunestack` program, and turns their errors into exit codes."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from stacks.cloud.errors import CloudError
from stacks.toolchain.programs import InstallFailed
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput, Problem
from tunestack.commands.check import check
from tunestack.commands.cost import cost
from tunestack.commands.deploy import PASS_THROUGH, cdktf, doctor, down, plan, secret, up
from tunestack.commands.predict import predict
from tunestack.commands.promote import promote
from tunestack.commands.results import chat, compare, export, merge, push, score
from tunestack.commands.run import run
from tunestack.commands.runs import fetch, logs, report, status, stop
from tunestack.commands.workspace import ci, data, import_, init, render

app = typer.Typer(
    help="Fine-tune language models on GKE. Commands read the workspace in the current folder.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    *(init, check, data, render, run, doctor, plan, up, down),
    *(status, logs, stop, fetch, report, cost, score, compare, predict),
    *(chat, merge, export, push, promote, import_, ci),
):
    app.command(command.__name__.rstrip("_"))(command)
app.add_typer(secret, name="secret")
app.command(context_settings=PASS_THROUGH)(cdktf)


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("tunestack"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="tunestack")
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except (IsADirectoryError, NotADirectoryError, PermissionError) as error:
        if not error.filename:
            raise
        message = f"can't be used ({error.strerror}); restore it, or change its permissions"
        print(BadInput(Problem(message, file=str(error.filename2 or error.filename))), file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except (CloudError, InstallFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_FAILED)
