"""How many steps and tokens a run goes through."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

from stacks.config.run import Run
from trainer.errors import BadInput
from trainer.recipe import Recipe
from tunestack.forecast.rows import Rows, read_rows

LONGEST_MARGIN = 1.25  # a row's tokens are counted without the real chat template


@dataclass(frozen=True)
class Work:
    """None is unknown."""

    rows: int | None
    steps: int | None
    rows_trained: int | None
    """Over all epochs."""
    row_tokens: float | None
    """The mean, of both sides of a pair together; for GRPO, of the prompt."""
    longest: int | None
    """No sequence is longer than this. Known only if every row was measured."""

    @property
    def tokens(self) -> int | None:
        return round(self.rows_trained * self.row_tokens) if self.rows_trained and self.row_tokens else None


def work_of(run: Run, recipe: Recipe, tokenizer: Path | None) -> Work:
    """Only the workspace's own files are read."""
    data, train = recipe.data, recipe.train
    count, row_tokens, longest = data.max_rows, None, None
    rows, problems = None, []
    for key, measure in ("eval", None), ("train", tokenizer):  # held-out rows are only checked
        try:
            rows = _read(run, recipe, key, measure)
        except BadInput as error:
            problems += [replace(p, file=p.file.removeprefix(f"{run.root}/")) for p in error.problems]
    if problems:
        raise BadInput(*problems)
    if rows:
        count = rows.count
        if rows.lengths:
            row_tokens = sum(map(sum, rows.lengths)) / len(rows.lengths)
        if len(rows.lengths) == count:
            longest = min(train.max_length, math.ceil(max(map(max, rows.lengths)) * LONGEST_MARGIN))
    if count is None:
        steps = train.max_steps
        return Work(None, steps, steps and steps * train.global_batch_size, None, None)
    if data.eval_fraction:
        count = max(1, count - max(1, round(data.eval_fraction * count)))
    per_epoch = math.ceil(count / train.global_batch_size)
    steps = train.max_steps or max(1, math.ceil(round(train.epochs * per_epoch, 6)))
    epochs, further = divmod(steps, per_epoch)
    return Work(count, steps, epochs * count + further * train.global_batch_size, row_tokens, longest)


def _read(run: Run, recipe: Recipe, key: str, tokenizer: Path | None) -> Rows | None:
    locations, most = getattr(recipe.data, key), recipe.data.max_rows if key == "train" else None
    if not locations or any(location not in run.inputs for location in locations):
        return None
    inputs = [run.inputs[location] for location in locations]
    digests, paths = tuple(found.digest for found in inputs), tuple(found.path for found in inputs)
    columns, length = recipe.data.columns, recipe.train.max_length
    return read_rows(digests, paths, key, recipe.task, columns, length, most, tokenizer)
