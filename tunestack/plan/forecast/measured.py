"""Finds a similar run that has finished, in the environment's bucket, for its measured speed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from stacks.cloud.errors import CloudError
from stacks.config.target import Target
from stacks.workloads.pod import hardware_of
from trainer.errors import BadInput
from trainer.runs.billed_time import BILLED_SECONDS, STARTS, seconds_by_phase
from trainer.runs.folder import ANY_RUN, RESULT_JSON, RUNS, run_of
from trainer.runs.record import RunRecord
from trainer.runs.schema import number
from trainer.spec import Recipe, Settings
from tunestack.plan.forecast.fit import Fit
from tunestack.plan.forecast.model_files import DOWNLOAD_SECONDS, NoForecast, RemoteService
from tunestack.plan.forecast.work import TrainingWork

NEWEST = 30  # finished runs are looked at
LEAST_STEPS = 20  # in fewer, compiling and warming up are too much of the time
ALIKE = 2  # the tokens of a step may differ by this factor
FORMER_LAYOUT: dict[str, Any] = {
    "replicas": 1,
    "offload_activations": False,
}  # of runs that don't state these
LAYOUT_KEYS = "sharding", "offload", "gradient_checkpointing", *FORMER_LAYOUT


@dataclass(frozen=True)
class MeasuredRun:
    """A finished run, with its measured speed."""

    run: str
    recipe: Recipe
    described: dict[str, Any]
    """Its run.json."""
    tokens: float
    seconds: float
    """Both of an average step."""
    steps: int

    @property
    def billed(self) -> dict[str, float] | None:
        """The seconds of all its starts by phase. An earlier release recorded none."""
        return seconds_by_phase(self.described.get(BILLED_SECONDS))

    @property
    def starts(self) -> float:
        return max(1, number(self.described.get(STARTS)) or 1)

    def step_seconds(self, fit: Fit, work: TrainingWork) -> float | None:
        """Returns what a step of the other run would take, or None if the two aren't alike."""
        experiment, layout = fit.workload.run.experiment.with_train(work.chosen), fit.layout
        chosen = {"hardware": hardware_of(fit.workload), "precision": fit.footprint.precision}
        chosen |= {name: getattr(layout, name) for name in LAYOUT_KEYS}
        same_model = str(experiment.model) == self.recipe.model
        same_work = _work(experiment) == _work(self.recipe)
        if not (same_model and same_work and chosen.items() <= (FORMER_LAYOUT | self.described).items()):
            return None
        if work.row_tokens and not experiment.task_spec.samples:
            ratio = work.row_tokens * experiment.train.batch_size / self.tokens
            return self.seconds * ratio if 1 / ALIKE <= ratio <= ALIKE else None
        same_length = experiment.train.max_length == self.recipe.train.max_length
        return self.seconds if same_length and experiment.data == self.recipe.data else None


def _work(settings: Settings) -> tuple[object, ...]:
    """Returns the settings that decide what a step has to do with its rows."""
    train, compute, sampled = settings.train, settings.compute, ("num_generations", "max_completion_length")
    return (
        (settings.task, settings.method, settings.lora.targets, settings.lora.dora, settings.images),
        (train.batch_size, train.optimizer),
        (compute.micro_batch_size, compute.fast_path, compute.attention),
        (*map(settings.trl.get, sampled), bool(settings.trl.get("beta"))),
    )


def finished_runs(target: Target, offline: bool) -> list[MeasuredRun]:
    """Returns the newest first. There are none if the bucket can't be read, as before the first `up`."""
    with suppress(NoForecast):
        if target.on_gke:
            return RemoteService("Google", offline).ask(DOWNLOAD_SECONDS, lambda: _newest(target), "no runs")
    return []


def _newest(target: Target) -> list[MeasuredRun]:
    from stacks.cloud.runs_bucket import RunsBucket
    from trainer.storage.client import PROMPTLY

    bucket, pattern = RunsBucket(target), f"{ANY_RUN}/{RESULT_JSON}"
    with bucket.translate_errors(), ThreadPoolExecutor(8) as pool:
        results = bucket.objects.list_blobs(prefix=f"{RUNS}/", match_glob=pattern, **PROMPTLY)
        runs = [run_of(blob.name) for blob in sorted(results, key=lambda blob: blob.updated, reverse=True)]
        found = pool.map(lambda run: _measured(run, RunRecord(bucket.folder(run))), runs[:NEWEST])
        return list(filter(None, found))


def _measured(run: str, record: RunRecord) -> MeasuredRun | None:
    # A script's folder has other files, and a newer release's other keys.
    with suppress(BadInput, LookupError, TypeError, ValidationError):
        steps, tokens, seconds = _totals(record)
        if steps >= LEAST_STEPS and tokens > 0 and seconds > 0:
            recipe = Recipe.model_validate(record.description["recipe"])
            return MeasuredRun(run, recipe, record.description, tokens / steps, seconds / steps, int(steps))
    return None


def _totals(record: RunRecord) -> tuple[float, ...]:
    try:
        return tuple(dict(record.result or {})[key] for key in ("steps", "tokens", "seconds"))
    except CloudError as error:
        if error.status != 403:
            raise
    # The result quotes rows, so the account that reviews pull requests adds up the metrics.
    steps = [line for line in record.metrics if "tokens" in line]
    return len(steps), sum(step["tokens"] for step in steps), sum(step["seconds"] for step in steps)
