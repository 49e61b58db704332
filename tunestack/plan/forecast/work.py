"""Counts the rows, steps and tokens that a run goes through."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean

from stacks.config.run import Run
from trainer.datasets.rows import counted
from trainer.datasets.split import empty_side
from trainer.errors import BadInput, Problem
from trainer.sizing import lengths
from trainer.sources import benchmarks
from trainer.sources.data_files import not_data
from trainer.spec import Recipe, defaults
from trainer.spec.data import weighted_count
from trainer.spec.evaluation import NO_SHOTS_FOR_TEXT, NO_SHOTS_WITH_IMAGES, names_a_folder
from trainer.spec.training import USUAL_BATCH_SIZE
from tunestack.plan.forecast.models import SizedModel
from tunestack.plan.forecast.rows import EntrySizes, RowSurvey, read_rows

# A row's tokens are counted without the real chat template, which may add this share, or so many.
MARGIN_SHARE, MARGIN_TOKENS = 0.25, 512


@dataclass(frozen=True)
class TrainingWork:
    """The amount of training in a run. None stands for unknown."""

    rows: int | None
    steps: int | None
    rows_trained: int | None
    """The rows of all epochs together."""
    row_tokens: float | None
    """The mean tokens of a row, with both sides of a pair together; for GRPO, of the prompt."""
    longest: int | None
    """No sequence is longer than this."""
    warnings: tuple[Problem, ...] = ()
    """The warnings about the rows that were read."""
    image_tokens: float = 0
    """Of `row_tokens`, those of images."""
    first_image: tuple[str, int] | None = None
    """The file and the line of the first row that has one."""
    bounded: bool = False
    """True if the rows weren't counted, so that `rows` is only the most that there can be."""
    chosen: dict[str, float] = field(default_factory=dict)
    """The keys of `train` that the run will choose, if its rows were counted."""
    cut: int = 0
    """About how many training rows `train.max_length` cuts or drops."""
    longest_held_out: int = 0
    """The tokens of the longest held-out row, which is never cut."""
    held_out: int | None = 0
    """The number of held-out rows."""
    steps_per_epoch: int | None = None
    benchmarks: int = 0
    """How many `eval.benchmarks` names. A folder may hold several."""

    @property
    def epochs(self) -> float | None:
        return self.rows_trained / self.rows if self.rows and self.rows_trained else None

    @property
    def tokens(self) -> int | None:
        return round(self.rows_trained * self.row_tokens) if self.rows_trained and self.row_tokens else None


@dataclass
class EpochShare:
    """The rows and tokens that one entry of `data.train` gives to an epoch, before its weight applies."""

    rows: float = 0
    tokens: float = 0
    cut: float = 0
    image_tokens: float = 0
    """Of an average row."""


def work_of(run: Run, recipe: Recipe, model: SizedModel | None) -> TrainingWork:
    """Counts a run's work, reading only the workspace's own files. Raises BadInput for their errors."""
    positions, found, problems = model.positions if model else lengths.UNLIMITED, {}, []
    for key in "eval", "train":
        try:
            if rows := _read(run, recipe, key, model):
                found[key] = rows
        except BadInput as error:
            problems += error.problems
    try:
        benchmarked = _count_benchmarks(run, recipe)
    except BadInput as error:
        problems += [replace(each, file=f"experiment {run.name}") for each in error.problems]
    if recipe.eval.shots and (why := _why_no_shots(found)):
        problems.append(Problem(why, "eval.shots", f"experiment {run.name}"))
    read = list(found.values())
    if problems := problems or list(_refusals(run, recipe, positions, read)):
        raise BadInput(*(replace(p, file=p.file.removeprefix(f"{run.root}/")) for p in problems))
    warnings = [replace(p, message=p.message.replace(f"{run.root}/", "")) for p in _warnings(found)]
    if rows := found.get("train"):
        shares = [_share(entry, recipe, positions) for entry in rows.entries]
    else:
        kept = 1 - (recipe.data.eval_fraction or 0)
        shares = [EpochShare(count * kept) for count in _stated_counts(recipe)]
    work = _training(recipe, shares, model) if rows else _at_most(recipe, shares, model)
    if work.cut:
        total = round(sum(each.rows for each in shares))
        message = f"cuts or drops about {work.cut:,} of {total:,} training rows"
        warnings.append(Problem(f"{message}; without it, they are trained whole", "train.max_length"))
    if recipe.eval.benchmarks and not benchmarks.has_lm_eval():
        warnings.append(
            Problem(f"only the pod can check them; to do so here, {benchmarks.INSTALL}", benchmarks.KEY)
        )
    return replace(
        work,
        benchmarks=benchmarked,
        longest=_longest(recipe, positions, read) if rows and work.row_tokens else None,
        warnings=tuple(replace(each, file=f"experiment {run.name}") for each in warnings),
        first_image=next((each.first_image for each in read if each.first_image), None),
        longest_held_out=max((n for n in _held_out_lengths(found) if n <= positions), default=0),
        held_out=_held_out_rows(recipe, found.get("eval"), sum(share.rows for share in shares)),
        bounded=bool(shares) and not rows,
        chosen=work.chosen if rows else {},
    )


def _why_no_shots(found: dict[str, RowSurvey]) -> str | None:
    if any(rows.first_image for rows in found.values()):
        return NO_SHOTS_WITH_IMAGES
    sizes = ((key, size) for key, rows in found.items() for entry in rows.entries for size in entry.sizes)
    return (
        NO_SHOTS_FOR_TEXT
        if any(size.is_text and (key == "eval" or size.held_out) for key, size in sizes)
        else None
    )


def _count_benchmarks(run: Run, recipe: Recipe) -> int:
    """Raises BadInput for one that lm-eval can't run, if that is installed."""
    entries = recipe.eval.benchmarks
    if not (entries and benchmarks.has_lm_eval()):
        return len(entries)
    paths = {location: found.path for location, found in run.inputs.items()}
    remote = sum(names_a_folder(entry) and entry not in paths for entry in entries)
    return len(benchmarks.find_benchmarks(recipe.eval, paths.get)) + remote


def _at_most(recipe: Recipe, shares: list[EpochShare], model: SizedModel | None) -> TrainingWork:
    """Fewer rows than `max_rows` allows may be repeated more often, and so take more steps."""
    work = _training(recipe, shares, model)
    if not (work.rows and work.steps and work.rows_trained) or recipe.train.max_steps:
        return work
    steps, trained = work.steps, work.rows_trained
    for rows in range(1, min(work.rows, defaults.WANTED_STEPS * USUAL_BATCH_SIZE)):
        train = recipe.train.model_copy(update=defaults.choose(recipe, rows, None))
        steps, trained = max(steps, train.steps(rows)), max(trained, train.rows_trained(rows))
    return replace(work, steps=steps, rows_trained=trained)


def _training(recipe: Recipe, shares: list[EpochShare], model: SizedModel | None) -> TrainingWork:
    if not shares:
        steps = recipe.train.max_steps
        return TrainingWork(None, steps, steps and steps * recipe.train.batch_size, None, None)
    weights = [source.weight for source in recipe.data.sources("train")]
    counts = [
        weighted_count(round(share.rows), weight) for share, weight in zip(shares, weights, strict=True)
    ]
    count, weighed = max(1, sum(counts)), counts if sum(counts) else None
    chosen = defaults.choose(recipe, count, model.width if model else None)
    train = recipe.with_train(chosen).train
    return TrainingWork(
        count,
        train.steps(count),
        train.rows_trained(count),
        fmean([share.tokens / (share.rows or 1) for share in shares], weighed) or None,
        None,
        image_tokens=fmean([share.image_tokens for share in shares], weighed),
        chosen=chosen,
        steps_per_epoch=train.steps_per_epoch(count),
        cut=math.ceil(sum(share.cut for share in shares)),
    )


def _share(entry: EntrySizes, recipe: Recipe, positions: int) -> EpochShare:
    share, limit = EpochShare(image_tokens=entry.image_tokens), recipe.train.max_length or lengths.UNLIMITED
    for size, copies in entry.sizes.items():
        held_out = (recipe.data.eval_fraction or 0) if size.held_out is None else size.held_out
        trained = copies * (1 - held_out)
        if size.is_text:
            step = lengths.text_row_tokens(recipe.train.max_length, positions) - 1
            share.rows += trained * max(1, math.ceil((size.longest - 1) / step))
            share.tokens += trained * size.longest
        else:
            share.rows += trained
            share.tokens += trained * sum(min(tokens, limit) for tokens in size.sequences)
            share.cut += trained if size.longest > limit else 0
    return share


def _longest(recipe: Recipe, positions: int, read: list[RowSurvey]) -> int:
    longest = 0
    for size in (size for rows in read for entry in rows.entries for size in entry.sizes):
        tokens = size.longest + min(math.ceil(size.longest * MARGIN_SHARE), MARGIN_TOKENS)
        if size.is_text:
            tokens = min(tokens, lengths.text_row_tokens(recipe.train.max_length, positions))
        longest = max(longest, tokens)
    return min(longest, recipe.train.max_length or lengths.row_limit(recipe, positions))


def _held_out_rows(recipe: Recipe, survey: RowSurvey | None, trained: float) -> int | None:
    if fraction := recipe.data.eval_fraction:
        return math.ceil(trained * fraction / (1 - fraction)) or None
    if survey:
        return survey.count
    limits = [source.max_rows or 0 for source in recipe.data.sources("eval")]
    return sum(limits) if all(limits) else None


def _held_out_lengths(found: dict[str, RowSurvey]) -> Iterator[int]:
    for key, rows in found.items():
        sizes = (size for entry in rows.entries for size in entry.sizes)
        yield from (size.longest for size in sizes if (key == "eval" or size.held_out) and not size.is_text)


def _refusals(run: Run, recipe: Recipe, positions: int, read: list[RowSurvey]) -> Iterator[Problem]:
    for rows in read:
        for tokens, file, line in rows.longest_rows if not recipe.train.max_length else ():
            if tokens > lengths.row_limit(recipe, positions):
                yield Problem(lengths.too_long(recipe, positions), file=file, line=line)
        sides = {size.held_out for entry in rows.entries for size in entry.sizes}
        if recipe.data.eval_fraction and sides in ({True}, {False}):
            yield replace(
                empty_side(rows.count, rows.count if True in sides else 0), file=f"experiment {run.name}"
            )


def _stated_counts(recipe: Recipe) -> list[int]:
    """Returns the most rows that each entry can have, if `max_rows` says so."""
    room, counts = recipe.data.max_rows, []
    for source in recipe.data.sources("train"):
        limits = [limit for limit in (source.max_rows, room) if limit is not None]
        if not limits:
            return []
        counts.append(min(limits))
        room = room and room - counts[-1]
    return counts


def _warnings(found: dict[str, RowSurvey]) -> Iterator[Problem]:
    for key, rows in found.items():
        for note, where in rows.counts.first_noted.items():
            yield Problem(f"{note} (first: {where})", f"data.{key}")
    read = {name for rows in found.values() for name in rows.counts.files}
    for key, rows in found.items():
        reasons: dict[str, list[str]] = {}
        for name, why in rows.passed_over.items():
            if name not in read and not not_data([name]):
                reasons.setdefault(why, []).append(name)
        for why, names in reasons.items():
            others = f" and {counted(len(names) - 1, 'other')}" if names[1:] else ""
            yield Problem(f"{names[0]}{others}: passed over, as {why}", f"data.{key}")
    train, held_out = found.get("train"), found.get("eval")
    if train and held_out:
        trained = set(train.prompts)
        if both := sum(prompt in trained for prompt in held_out.prompts):
            whole = len(train.prompts) == train.count and len(held_out.prompts) == held_out.count
            share = f"{'' if whole else 'at least '}{both:,} of {held_out.count:,}"
            yield Problem(
                f"{share} held-out rows are also trained on, and will count in no figure", "data.eval"
            )


def _read(run: Run, recipe: Recipe, key: str, model: SizedModel | None) -> RowSurvey | None:
    locations = [source.path for source in recipe.data.sources(key)]
    if not locations or any(location not in run.inputs for location in locations):
        return None
    inputs = [run.inputs[location] for location in locations]
    digests, paths = tuple(found.digest for found in inputs), tuple(found.path for found in inputs)
    processor = json.dumps({**(model.processor if model else {}), **recipe.images.processor})
    return read_rows(digests, paths, key, recipe.task, recipe.data, model and model.tokenizer, processor)
