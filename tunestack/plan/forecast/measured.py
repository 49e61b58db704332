"""Finds a similar run that has finished, in the environment's bucket, for its measured speed."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from stacks.config.target import Target
from stacks.workloads.pod import hardware_of
from trainer.runs.folder import ANY_RUN, METRICS_JSONL, RESULT_JSON, RUN_JSON, RUNS, run_of, run_path
from trainer.spec import Recipe, Settings
from tunestack.plan.forecast.fit import Fit
from tunestack.plan.forecast.model_files import DOWNLOAD_SECONDS, NoForecast, RemoteService
from tunestack.plan.forecast.work import TrainingWork

NEWEST = 30  # finished runs are looked at
LEAST_STEPS = 20  # in fewer, compiling and warming up are too much of the time
ALIKE = 2  # the tokens of a step may differ by this factor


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

    def step_seconds(self, fit: Fit, work: TrainingWork) -> float | None:
        """Returns what a step of the other run would take, or None if the two aren't alike."""
        experiment, layout = fit.workload.run.experiment.with_train(work.chosen), fit.layout
        chosen = {"hardware": hardware_of(fit.workload), "precision": fit.footprint.precision}
        chosen |= {name: getattr(layout, name) for name in ("sharding", "offload", "gradient_checkpointing")}
        same_model = str(experiment.model) == self.recipe.model
        same_work = _work(experiment) == _work(self.recipe)
        if not (same_model and same_work and chosen.items() <= self.described.items()):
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
            return RemoteService("Google", offline).ask(
                DOWNLOAD_SECONDS, lambda: _read_all(target.bucket), "no runs"
            )
    return []


def _read_all(name: str) -> list[MeasuredRun]:
    from google.api_core.exceptions import Forbidden

    from stacks.cloud import buckets
    from trainer.storage.client import PROMPTLY

    def content(run: str, file: str) -> bytes:
        return bytes(bucket.get_blob(f"{run_path(run)}/{file}", **PROMPTLY).download_as_bytes(**PROMPTLY))

    def totals(run: str) -> dict[str, Any]:
        try:
            return dict(json.loads(content(run, RESULT_JSON)))
        except Forbidden:  # It quotes rows, so the account that reviews pull requests adds up the metrics.
            lines = map(json.loads, content(run, METRICS_JSONL).splitlines())
            steps = [line for line in lines if "tokens" in line]
            sums = {key: sum(step[key] for step in steps) for key in ("tokens", "seconds")}
            return {"steps": len(steps), **sums}

    def read(run: str) -> MeasuredRun | None:
        # A script's folder has other files, and a newer release's other keys.
        with suppress(AttributeError, LookupError, TypeError, ValidationError, ValueError):
            described, result = json.loads(content(run, RUN_JSON)), totals(run)
            if (steps := result["steps"]) >= LEAST_STEPS and result["tokens"] > 0 and result["seconds"] > 0:
                recipe = Recipe.model_validate(described["recipe"])
                return MeasuredRun(
                    run, recipe, described, result["tokens"] / steps, result["seconds"] / steps
                )
        return None

    with buckets.translate_errors(name), ThreadPoolExecutor(8) as pool:
        bucket = buckets.bucket(name)
        results = bucket.list_blobs(prefix=f"{RUNS}/", match_glob=f"{ANY_RUN}/{RESULT_JSON}", **PROMPTLY)
        newest = sorted(results, key=lambda blob: blob.updated, reverse=True)[:NEWEST]
        return list(filter(None, pool.map(read, (run_of(blob.name) for blob in newest))))
