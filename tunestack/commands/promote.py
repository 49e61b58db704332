"""Implements `tunestack promote`, which takes a result to an environment and pins it there."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from tunestack.commands.options import AcceptWorse, MovedBase, RunName, require_train_extra


def promote(
    run: RunName,
    to: Annotated[str, typer.Option("--to", metavar="E", help="The environment that is to serve it.")],
    name: Annotated[str, typer.Option("--as", metavar="NAME", help="Its name in that one's `serve`.")],
    source: Annotated[
        str | None, typer.Option("--from", metavar="E", help="The run's environment; omitted: this machine.")
    ] = None,
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Omitted: the entry's, or the only one.")
    ] = None,
    base: MovedBase = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows to compare on; omitted: the run's held-out rows.")
    ] = None,
    scores: Annotated[
        list[str] | None,
        typer.Option("--score", metavar="SCORE", help="One of the scores to compare by; omitted: the run's."),
    ] = None,
    max_rows: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="How many rows; omitted: eval.max_rows.")
    ] = None,
    accept_worse: AcceptWorse = False,
) -> None:
    """Copy a result to an environment, compare it with the pinned model, and pin it. It deploys nothing."""
    require_train_extra()
    from tunestack.results.promote.comparison import ComparisonOptions
    from tunestack.results.promote.promotion import PromotionRequest

    compared_by = ComparisonOptions(data, scores or [], max_rows)
    request = PromotionRequest(Path.cwd(), run, source, to, name, pool, base, compared_by, accept_worse)
    with redirect_stdout(sys.stderr):  # what a library or a score prints would be taken for the result
        lines = request.carry_out()
    print(*lines, sep="\n")
