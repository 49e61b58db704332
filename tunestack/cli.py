"""Registers the commands of the `tunestack` program, and turns their errors into exit codes."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from stacks.cloud.errors import CloudError
from stacks.toolchain.programs import InstallFailed
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput, Problem
from tunestack.commands.cdktf import PASS_THROUGH, cdktf
from tunestack.commands.chat import chat
from tunestack.commands.check import check
from tunestack.commands.ci import ci
from tunestack.commands.data import data
from tunestack.commands.doctor import doctor
from tunestack.commands.down import down
from tunestack.commands.export import export
from tunestack.commands.fetch import fetch
from tunestack.commands.import_ import import_
from tunestack.commands.init import init
from tunestack.commands.logs import logs
from tunestack.commands.merge import merge
from tunestack.commands.plan import plan
from tunestack.commands.push import push
from tunestack.commands.render import render
from tunestack.commands.report import report
from tunestack.commands.run import run
from tunestack.commands.score import score
from tunestack.commands.secret import secret
from tunestack.commands.status import status
from tunestack.commands.stop import stop
from tunestack.commands.up import up

app = typer.Typer(
    help="Fine-tune language models on GKE. Commands read the workspace in the current folder.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    *(init, check, data, render, run, doctor, plan, up, down),
    *(status, logs, stop, fetch, report, score, chat, merge, export, push, import_, ci),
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
