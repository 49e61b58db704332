"""Counts the rows, steps and tokens that a run goes through."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stacks.config.run import Run
from trainer.errors import BadInput, Problem
from trainer.recipe import Recipe
from trainer.recipe.data import weighted_count
from tunestack.forecast.rows import Rows, read_rows

LONGEST_MARGIN = 1.25  # a row's tokens are counted without the real chat template


@dataclass(frozen=True)
class Work:
    """The amount of training in a run. None stands for unknown."""

    rows: int | None
    steps: int | None
    rows_trained: int | None
    """The rows of all epochs together."""
    row_tokens: float | None
    """The mean tokens of a row, with both sides of a pair together; for GRPO, of the prompt."""
    longest: int | None
    """No sequence is longer than this. Known only if every row was measured."""
    warnings: tuple[Problem, ...] = ()
    """The warnings about the rows that were read."""
    image_tokens: float = 0
    """Of `row_tokens`, those of images."""
    first_image: tuple[str, int] | None = None
    """The file and the line of the first row that has one."""
    bounded: bool = False
    """True if the rows weren't counted, so that `rows` is only the most that there can be."""

    @property
    def epochs(self) -> float | None:
        return self.rows_trained / self.rows if self.rows and self.rows_trained else None

    @property
    def tokens(self) -> int | None:
        return round(self.rows_trained * self.row_tokens) if self.rows_trained and self.row_tokens else None


def work_of(
    run: Run, recipe: Recipe, tokenizer: Path | None, processor: Mapping[str, Any] | None = None
) -> Work:
    """Counts a run's work, reading only the workspace's own files. `processor` has the model's settings."""
    data, train = recipe.data, recipe.train
    found, problems = {}, []
    for key, measure in ("eval", None), ("train", tokenizer):  # held-out rows are only checked
        try:
            found[key] = _read(run, recipe, key, measure, {**(processor or {}), **recipe.images.processor})
        except BadInput as error:
            problems += [replace(p, file=p.file.removeprefix(f"{run.root}/")) for p in error.problems]
    if problems:
        raise BadInput(*problems)
    warnings = tuple(
        replace(p, message=p.message.replace(f"{run.root}/", ""), file=f"experiment {run.name}")
        for p in _warnings(found)
    )
    rows, row_tokens, longest = found["train"], None, None
    counts = [entry.count for entry in rows.entries] if rows else _stated_counts(recipe)
    if not counts:
        steps = train.max_steps
        return Work(None, steps, steps and steps * train.batch_size, None, None, warnings)
    held_out = max(1, round(data.eval_fraction * sum(counts))) / sum(counts) if data.eval_fraction else 0
    weights = [source.weight for source in data.sources("train")]
    shares = [rows * (1 - held_out) * weight for rows, weight in zip(counts, weights, strict=True)]
    count = weighted_count(sum(counts), sum(shares) / sum(counts))
    if rows and rows.lengths:
        means = [sum(map(sum, entry.lengths)) / (len(entry.lengths) or 1) for entry in rows.entries]
        row_tokens = sum(mean * share for mean, share in zip(means, shares, strict=True)) / (sum(shares) or 1)
        if len(rows.lengths) == rows.count:
            longest = min(train.max_length or 1024, math.ceil(max(map(max, rows.lengths)) * LONGEST_MARGIN))
    per_epoch = math.ceil(count / train.batch_size)
    steps = train.max_steps or max(1, math.ceil(round((train.epochs or 1) * per_epoch, 6)))
    epochs, further = divmod(steps, per_epoch)
    trained = epochs * count + further * train.batch_size
    entries = zip(rows.entries, shares, strict=True) if rows else ()
    image_tokens = sum(entry.image_tokens * share for entry, share in entries) / (sum(shares) or 1)
    first_image = next((each.first_image for each in found.values() if each and each.first_image), None)
    return Work(count, steps, trained, row_tokens, longest, warnings, image_tokens, first_image, not rows)


def _stated_counts(recipe: Recipe) -> list[int] | None:
    """Returns the most rows that each entry can have, if `max_rows` says so."""
    room, counts = recipe.data.max_rows, []
    for source in recipe.data.sources("train"):
        limits = [limit for limit in (source.max_rows, room) if limit is not None]
        if not limits:
            return None
        counts.append(min(limits))
        room = room and room - counts[-1]
    return counts


def _warnings(found: dict[str, Rows | None]) -> Iterator[Problem]:
    for key, rows in found.items():
        if rows:
            yield from (
                Problem(f"{note} (first: {where})", f"data.{key}")
                for note, where in rows.counts.first_noted.items()
            )
    train, held_out = found["train"], found["eval"]
    if train and held_out:
        trained = set(train.contents)
        if both := sum(content in trained for content in held_out.contents):
            whole = len(train.contents) == train.count and len(held_out.contents) == held_out.count
            share = f"{'' if whole else 'at least '}{both:,} of {held_out.count:,}"
            yield Problem(
                f"{share} held-out rows are also trained on; remove them from one side", "data.eval"
            )


def _read(
    run: Run, recipe: Recipe, key: str, tokenizer: Path | None, processor: dict[str, Any]
) -> Rows | None:
    data = recipe.data
    locations = [source.path for source in data.sources(key)]
    if not locations or any(location not in run.inputs for location in locations):
        return None
    inputs = [run.inputs[location] for location in locations]
    digests, paths = tuple(found.digest for found in inputs), tuple(found.path for found in inputs)
    length, most = (recipe.train.max_length or 1024), data.max_rows if key == "train" else None
    return read_rows(
        digests, paths, key, recipe.task, data.columns, length, most, tokenizer, data, json.dumps(processor)
    )
