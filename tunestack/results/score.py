"""Decides what `tunestack score` scores a finished run by, and records the outcome in its folder."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from stacks.config.experiment import Experiment
from stacks.config.run import Run
from stacks.workspace import Workspace
from trainer import quiet, variables
from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun, quiet_libraries
from trainer.runs.folder import PREDICTIONS_JSONL, RunFolder
from trainer.spec import Eval, Recipe
from trainer.spec.judge import JUDGE, KEY
from tunestack.local.paths import local_paths
from tunestack.results.other_rows import readings

DEFAULT_SCORE = "exact_match"


@dataclass(frozen=True)
class ScoreRequest:
    """What `tunestack score` is to do: a finished run, the scores, and the rows to answer."""

    folder: RunFolder
    recipe: Recipe
    """With the scores and the rows to use."""
    data: str | None
    """The rows, unless they are the run's own held-out ones."""
    system: bool | None = None
    """Whether the run's system prompt applies to those, if the user has said."""

    def run(self) -> list[str]:
        """Returns the lines to show. Scores on other rows leave result.json alone, which ranks the run."""
        quiet_libraries()
        quiet.no_progress_bars()
        from trainer.local.rescore import rescore

        keys = self.recipe.model_dump()
        if self.data:
            keys["data"] |= {"train": [self.data], "eval": [self.data], "eval_fraction": None}
        as_run = Run("score", Experiment.model_validate(keys), Path.cwd())
        os.environ[variables.PATHS] = json.dumps(local_paths(as_run, self.folder.path, to_train=False))
        if not self.data:
            return rescore(self.folder, self.recipe, PREDICTIONS_JSONL, own_rows=True)
        lines = []
        for reading in readings(self.recipe, self.data, self.system):
            name = f"predictions-{PurePosixPath(self.data).stem}{reading.suffix}.jsonl"
            lines += [f"{reading.description}:", *rescore(self.folder, reading.recipe, name, own_rows=False)]
        return lines


def plan_scoring(
    path: Path, data: str | None, scores: list[str], max_rows: int | None, system: bool | None = None
) -> ScoreRequest:
    run = FinishedRun.at(path)
    folder, described = run.folder, run.description
    run.cards()  # A broken one is refused before any work.
    if not described.is_by_trainer:
        raise BadInput(
            Problem("holds no finished run of our trainer; `tunestack run` it first", file=str(path))
        )
    recipe = Recipe.model_validate(described.recipe)
    if recipe.task_spec.is_reward_model:
        message = "holds a reward model, which writes no answers to score; result.json has its accuracy"
        raise BadInput(Problem(message, file=str(path)))
    if system is not None and not data:
        raise BadInput("--system and --no-system are for the rows of --data; name a file, or omit them")
    if not (data or recipe.data.eval or recipe.data.eval_fraction):
        raise BadInput(Problem("has no held-out rows; name some with --data FILE", file=str(path)))
    current = _current_eval(described.run)
    stated = current if current.all_scores else recipe.eval
    if not (chosen := scores or stated.all_scores):
        print(
            f"The experiment has no eval.scores, so this is {DEFAULT_SCORE}; --score chooses.",
            file=sys.stderr,
        )
    judge = (current.judge or recipe.eval.judge) if JUDGE in chosen else None
    if JUDGE in chosen and not judge:
        raise BadInput(
            Problem("is required by `judge`; add it to the experiment, and `judge` to its scores", KEY)
        )
    try:
        settings = Eval(
            scores=tuple(chosen or [DEFAULT_SCORE]),
            max_rows=max_rows or stated.max_rows,
            max_new_tokens=stated.max_new_tokens,
            judge=judge,
            shots=None if data else stated.shots,
        )
    except ValidationError as error:
        messages = (each["msg"].removeprefix("Value error, ") for each in error.errors())
        raise BadInput(*(Problem(message, "--score") for message in messages)) from None
    return ScoreRequest(folder, recipe.model_copy(update={"eval": settings}), data, system)


def _current_eval(run_id: str | None) -> Eval:
    """Returns the `eval` block that the run's experiment has now, since scores may be added afterwards."""
    name = (run_id or "").partition("/")[0]
    if not (name and any(Path("experiments").glob(f"{name}.y*ml"))):
        return Eval()
    runs = Workspace(Path.cwd()).experiment(name, ())
    return next((run for run in runs if run.id == run_id), runs[0]).experiment.eval
