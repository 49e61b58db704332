"""Implements `tunestack push`, which uploads a run's model to the Hugging Face Hub."""

from typing import Annotated

import typer

from tunestack.commands.extra import require_train_extra
from tunestack.commands.options import AcceptWorse, RunName


def push(
    run: RunName,
    repository: Annotated[str, typer.Argument(metavar="ORG/NAME", help="It is created if need be.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone see it; omitted: private.")] = False,
    merged: Annotated[bool, typer.Option("--merged", help="Merge the adapter, and push that.")] = False,
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The adapter's base on the hub; with --merged, wherever it is."),
    ] = None,
    accept_worse: AcceptWorse = False,
) -> None:
    """Upload a run's model and its card to the Hugging Face Hub, and print its address."""
    from tunestack.results.finished import one_run, require_no_worse
    from tunestack.results.push import push_run

    finished = one_run(run)
    if not accept_worse:
        require_no_worse(finished)
    if merged or base:
        finished.require_adapter_for("--merged" if merged else "--base")
        require_train_extra()
    print(push_run(finished, repository, public, merged, base))
