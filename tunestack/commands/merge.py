"""Implements `tunestack merge`, which folds a run's adapter into its base model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from trainer.errors import BadInput, Problem
from trainer.runs.folder import MERGED
from tunestack.commands.extra import require_train_extra
from tunestack.commands.options import MovedBase, RunName
from tunestack.runs.find import local_folders

if TYPE_CHECKING:
    from tunestack.results.finished import FinishedRun


def merge(
    run: RunName,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder, for a sweep's best; omitted: merged/ in each run's."),
    ] = None,
    base: MovedBase = None,
    precision: Annotated[
        Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="Of the saved weights; omitted: the run's.")
    ] = None,
) -> None:
    """Fold a run's adapter into its base model, check the result, and print its path."""
    from tunestack.results.finished import FinishedRun, one_run
    from tunestack.results.merge import merge_run, serving_hint

    require_train_extra()
    folders = local_folders(run)
    if output and len(folders) > 1:
        folders = [one_run(run).folder.path]
    merges: list[tuple[FinishedRun, Path]] = []
    problems: list[Problem] = []
    for folder in folders:
        try:
            merges.append((FinishedRun.at(folder), output or folder / MERGED))
            _require_mergeable(*merges[-1])
        except BadInput as error:
            problems += error.problems
    if problems:
        raise BadInput(*problems)
    for finished, target in merges:
        merge_run(finished, target, base, precision)
        print(target)
        print(serving_hint(target), file=sys.stderr)


def _require_mergeable(run: "FinishedRun", target: Path) -> None:
    if not run.is_adapter:
        message = "is a whole model, with no adapter to merge; use it as it is"
        raise BadInput(Problem(message, file=str(run.folder.model)))
    run.require_free(target)
