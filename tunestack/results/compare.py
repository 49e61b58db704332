"""Decides which rows and scores `tunestack compare` uses, and how each of the two runs reads those rows."""

import json
import os
from pathlib import Path

from stacks.config.experiment import Experiment
from stacks.config.run import Run
from trainer import quiet, variables
from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun, quiet_libraries
from trainer.runs.comparison import ModelComparison
from trainer.spec import Recipe
from trainer.spec.data import Source
from tunestack.local.paths import local_paths
from tunestack.results.other_rows import readings
from tunestack.results.score import plan_scoring


def compare_runs(
    old: FinishedRun, new: FinishedRun, data: str | None, scores: list[str], max_rows: int | None
) -> ModelComparison:
    """Without `data`, the rows come from the files that hold the new run's held-out rows."""
    for run in old, new:
        run.require_language_model()
        if not run.description.is_by_trainer:
            message = "isn't a run of our trainer, so the rows that it was trained on aren't known"
            raise BadInput(Problem(message, file=str(run.folder.path)))
    first, last = (
        Recipe.model_validate(old.description.recipe),
        plan_scoring(new.folder.path, data, scores, max_rows).recipe,
    )
    sources = [Source(path=data)] if data else last.data.sources("eval") or last.data.sources("train")
    files = [source.path for source in sources]
    _find_on_this_machine(last, files)
    quiet_libraries()
    quiet.no_progress_bars()
    from trainer.local.compare import compare

    of_old = [_reading(old, first, file) for file in files]
    of_new = [_reading(new, last, data)] if data else [_own_reading(last, source) for source in sources]
    return compare((old, of_old), (new, of_new), last.eval)


def _find_on_this_machine(recipe: Recipe, files: list[str]) -> None:
    """Maps the rows and the scores' files. What the runs began with isn't needed, and may be gone."""
    keys = {"model": "any/model", "data": {"train": files, "eval": files}, "eval": recipe.eval.model_dump()}
    as_run = Run("compare", Experiment.model_validate(keys), Path.cwd())
    os.environ[variables.PATHS] = json.dumps(local_paths(as_run, to_train=False))


def _reading(run: FinishedRun, recipe: Recipe, file: str) -> Recipe:
    """A run is asked as it is served, with its system prompt."""
    (reading,) = readings(recipe, file, system=True if recipe.data.system else None)
    print(f"{run.name}: {reading.description}")
    return reading.recipe


def _own_reading(recipe: Recipe, source: Source) -> Recipe:
    whole = (source.model_copy(update={"weight": 1, "max_rows": None}),)
    data = recipe.data.model_copy(update={"train": whole, "eval": whole, "eval_fraction": None})
    return recipe.model_copy(update={"data": data})
