"""Implements `tunestack score`, which scores the answers of a finished run."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from tunestack.commands.extra import require_train_extra
from tunestack.commands.options import RunName
from tunestack.runs.find import local_folders


def score(
    run: RunName,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows to score on; omitted: the run's held-out rows.")
    ] = None,
    scores: Annotated[
        list[str] | None,
        typer.Option("--score", metavar="SCORE", help="One of the scores; omitted: the experiment's."),
    ] = None,
    max_rows: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="How many rows; omitted: eval.max_rows.")
    ] = None,
    system: Annotated[
        bool | None,
        typer.Option(help="Whether data.system applies to --data; omitted: both, for rows like the run's."),
    ] = None,
) -> None:
    """Score a finished run's answers before and after training, and write its predictions."""
    require_train_extra()
    from tunestack.results.score import plan_scoring

    for each in [plan_scoring(folder, data, scores or [], max_rows, system) for folder in local_folders(run)]:
        with redirect_stdout(sys.stderr):  # what a library or a score prints would be taken for the result
            lines = each.run()
        print(*lines, sep="\n")
