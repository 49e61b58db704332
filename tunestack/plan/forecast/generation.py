"""Forecasts `task: generate`: its prompts, the memory that answering them takes, and how long it lasts."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean

from stacks.config.run import Run
from trainer.datasets.messages import Message
from trainer.datasets.prompts import PromptFormat, PromptReader
from trainer.datasets.rows import MAX_PROBLEMS, BrokenRow
from trainer.datasets.schemas import Example
from trainer.errors import BadInput, Problem
from trainer.runs.billed_time import STARTING
from trainer.sizing import speed
from trainer.sizing.memory import (
    CUDA_ON_DEVICE,
    CUDA_ON_HOST,
    LIBRARIES,
    USABLE_SHARE,
    Layout,
    PeakMemory,
    SamplingSize,
)
from trainer.sizing.parameters import frozen_bytes
from trainer.spec import Data, Recipe
from trainer.spec.generation import MOST_TOKENS, SAMPLER_ROWS
from trainer.spec.training import USUAL_LENGTH
from tunestack.plan.forecast import duration
from tunestack.plan.forecast.fit import Fit
from tunestack.plan.forecast.models import SizedModel
from tunestack.plan.forecast.rows import SAMPLE_ROWS
from tunestack.plan.forecast.tokens import TokenCounter
from tunestack.plan.forecast.work import TrainingWork

ANSWERING = "answering"
# Bytes a second in which a device reads its weights, once for each token of a batch: for the fast end, and
# for the slow one. By whether the device is a GPU.
MEMORY_RATES = {True: (3000e9, 200e9), False: (50e9, 10e9)}


@dataclass(frozen=True)
class GenerationFit(Fit):
    """The forecast of whether a model and one row's cache fit a device. Each rank holds a whole copy."""

    @cached_property
    def layout(self) -> Layout:
        return Layout("ddp", offload=False, gradient_checkpointing=False, micro_batch_size=1)

    @cached_property
    def need(self) -> PeakMemory:
        footprint = self.footprint
        longest = (self.longest or USUAL_LENGTH) + (footprint.settings.generate.max_new_tokens or MOST_TOKENS)
        parts = {
            "weights": int(frozen_bytes(footprint.settings, footprint.shape, footprint.width)),
            "cache": SamplingSize(footprint.shape, footprint.width).need(1, longest, own=footprint.fast),
            "runtime": CUDA_ON_DEVICE if footprint.on_gpu else LIBRARIES,
        }
        return PeakMemory(parts, LIBRARIES + CUDA_ON_HOST if footprint.on_gpu else 0, saving=0)

    @property
    def choices(self) -> str:
        return f"{self.footprint.precision}, a copy of the model on each rank"

    @property
    def _checkpoint(self) -> int:
        return 0

    def rows_at_once(self, length: int) -> int:
        """As in the pod, a batch takes half of the memory that the model leaves."""
        footprint, parts = self.footprint, self.need.parts
        spare = int(self.hardware.memory * USABLE_SHARE) - parts["weights"] - parts["runtime"]
        size = SamplingSize(footprint.shape, footprint.width, max(0, spare) // 2)
        return min(size.rows(length, own=footprint.fast), SAMPLER_ROWS)


def prompts_of(run: Run, recipe: Recipe, model: SizedModel | None) -> TrainingWork:
    """Counts the prompts, if they are in the workspace. Raises BadInput for broken rows among the first."""
    data = recipe.data
    if not (found := run.inputs.get(str(data.prompts))):
        return TrainingWork(data.max_rows, None, None, None, None, bounded=bool(data.max_rows))
    needs_reference = recipe.generate.needs_reference
    try:
        rows, lengths = _survey(found.digest, found.path, data, needs_reference, model and model.tokenizer)
    except BadInput as error:
        problems = (replace(each, file=each.file.removeprefix(f"{run.root}/")) for each in error.problems)
        raise BadInput(*problems) from None
    return TrainingWork(rows, None, None, fmean(lengths) or None, max(lengths) or None)


@cache
def _survey(
    _digest: str, path: Path, data: Data, needs_reference: bool, tokenizer: Path | None
) -> tuple[int, list[int]]:
    """Returns the number of rows, and the tokens of the first ones' prompts."""
    reader = PromptReader(str(path), PromptFormat.of_experiment(data))
    counter = TokenCounter(tokenizer, "grpo", {})  # which counts a row without its answer
    lengths, problems = list[int](), list[Problem]()
    for row in islice(reader, SAMPLE_ROWS):
        example = row.example
        if isinstance(example, Example) and needs_reference and not any(map(_says_something, example.answer)):
            fix = "name its column in data.columns.completion, or choose another score"
            example = BrokenRow(f"has no answer for generate.score to go by; {fix}")
        if isinstance(example, BrokenRow):
            problems.append(Problem(str(example), file=row.file.name, line=row.line or None))
        else:
            lengths += counter.sequences(example)
    if problems or not lengths:
        raise BadInput(*problems[:MAX_PROBLEMS] or [Problem("holds no rows", file=str(path))])
    return reader.count() if len(lengths) == SAMPLE_ROWS else len(lengths), lengths


def _says_something(turn: Message) -> bool:
    return bool(turn["content"].strip() or turn.get("tool_calls"))


def with_teachers_rows(run: Run, recipe: Recipe) -> Recipe:
    """Returns the recipe with a `max_rows` for each `run://` entry: its teacher's prompts, if counted."""
    if not run.data_parents:
        return recipe
    entries = []
    for source in recipe.data.sources("train"):
        limits = [source.max_rows]
        if (parent := run.data_parents.get(source.path)) and (theirs := parent.runs[0].recipe):
            limits.append(prompts_of(parent.runs[0], theirs, None).rows)
        entries.append(source.model_copy(update={"max_rows": min(filter(None, limits), default=None)}))
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"train": tuple(entries)})})


def answering_time(fit: GenerationFit, work: TrainingWork) -> duration.Duration | None:
    if not work.rows:
        return None
    limit = fit.footprint.settings.generate.max_new_tokens
    tokens = (min(limit, duration.ANSWER_TOKENS[0]), limit) if limit else duration.ANSWER_TOKENS
    fast, slow = (_answering_seconds(fit, work, tokens[end], end) / 3600 for end in (0, 1))
    first, last = (
        sum(ends) / 60 for ends in zip(duration.NODE_MINUTES, duration.LOADING_MINUTES, strict=True)
    )
    assumptions = [f"answers of {' to '.join(f'{each:,}' for each in dict.fromkeys(tokens))} tokens"]
    if not work.row_tokens:
        assumptions.append(f"prompts of {duration.FILLED[0] * USUAL_LENGTH:.0f} to {USUAL_LENGTH:,} tokens")
    if fit.footprint.settings.generate.score:
        assumptions.append("a score that takes no time")
    assumptions.append("no interruption, and no wait for capacity")
    return duration.Duration({STARTING: (first, last), ANSWERING: (fast, slow)}, assumptions)


def _answering_seconds(fit: GenerationFit, work: TrainingWork, tokens: int, end: int) -> float:
    """A batch's token takes the longest of its arithmetic, the reading of the weights, and the launches."""
    footprint, prompt = fit.footprint, work.row_tokens or USUAL_LENGTH * duration.FILLED[end]
    shape, rate = footprint.shape, fit.throughput.flops * duration.ROUGHLY_BUSY[end]
    answers = math.ceil((work.rows or 0) * footprint.settings.generate.samples / footprint.ranks)
    batches = math.ceil(answers / fit.rows_at_once(round(prompt + tokens)))
    reading = fit.need.parts["weights"] / MEMORY_RATES[footprint.on_gpu][end]
    waiting = batches * tokens * max(reading, shape.layers * duration.LAYER_SECONDS[end])
    for_prompt, for_both = (speed.forward_flops(shape, [prompt + more], more) for more in (0, tokens))
    return answers * for_prompt / rate + max(answers * (for_both - for_prompt) / rate, waiting)
