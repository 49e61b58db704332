"""Assembles a run's whole forecast, with its warnings and refusals."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads import cost
from stacks.workloads.workload import Workload
from trainer.errors import BadInput, Problem
from trainer.spec import Recipe
from tunestack.plan.forecast.duration import Duration, duration_of
from tunestack.plan.forecast.fit import Fit
from tunestack.plan.forecast.generation import GenerationFit, answering_time, prompts_of, with_teachers_rows
from tunestack.plan.forecast.measured import MeasuredRun, finished_runs
from tunestack.plan.forecast.models import ModelFinder, NoForecast, SizedModel, wrong_targets
from tunestack.plan.forecast.rows import too_few_rows
from tunestack.plan.forecast.work import TrainingWork, work_of


@dataclass(frozen=True)
class Forecast:
    """The forecast for one run in one environment: whether it fits, its time and its cost."""

    workload: Workload
    fit: Fit | None = None
    work: TrainingWork | None = None
    """Without a `fit`, it has no tokens."""
    duration: Duration | None = None
    no_forecast: str | None = None
    """Why there is no `fit`. The ceiling needs none."""
    data_problems: tuple[Problem, ...] = ()

    @classmethod
    def of(cls, workload: Workload, models: ModelFinder, finished: Iterable[MeasuredRun] = ()) -> Forecast:
        run = workload.run
        if not (run.experiment.uses_trainer and run.recipe):
            program = "a script" if run.experiment.script else "torchtune"
            unknown = f"what {program} needs isn't known"
            return cls(workload, no_forecast=unknown, data_problems=tuple(too_few_rows(workload)))
        if problems := wrong_targets(run, models):
            return cls(workload, no_forecast="its lora.targets are wrong", data_problems=tuple(problems))
        try:
            model, reward_models = models.of(run, workload.target), models.rewarding(run, workload.target)
            work = _work_of(run, run.recipe, model)
            if work.first_image:
                model = _with_tower(model, run, *work.first_image)
        except NoForecast as reason:
            return cls._without_model(workload, run.recipe, str(reason))
        except BadInput as error:
            return cls(workload, no_forecast="its data can't be read", data_problems=tuple(error.problems))
        if run.recipe.generates:
            held = GenerationFit(workload, model, work.longest)
            return cls(workload, held, work, None if held.shortages else answering_time(held, work))
        fit = Fit(workload, model, work.longest, reward_models, work.row_tokens, work.chosen)
        return cls(workload, fit, work, None if fit.shortages else duration_of(fit, work, finished))

    @classmethod
    def _without_model(cls, workload: Workload, recipe: Recipe, reason: str) -> Forecast:
        """Reads the rows all the same."""
        try:
            return cls(workload, work=_work_of(workload.run, recipe, None), no_forecast=reason)
        except BadInput as error:
            return cls(workload, no_forecast=reason, data_problems=tuple(error.problems))

    @property
    def downloads(self) -> dict[str, int]:
        """The bytes of each model that it takes from the hub through NAT."""
        models = (self.fit.model, *self.fit.reward_models) if self.fit and self.workload.target.on_gke else ()
        return {model.hub_id: model.stored_bytes for model in models if model.hub_id}

    @property
    def verdict(self) -> str:
        return self.fit.verdict if self.fit else "no forecast"

    @property
    def ceiling_usd(self) -> float | None:
        return cost.ceiling_usd(self.workload)

    @property
    def spot_usd_per_hour(self) -> float | None:
        """The run's price on Spot, if its pool has Spot beside a dearer capacity."""
        price = self.workload.node.spot_usd_per_hour
        return None if price is None else price * self.workload.compute.nodes

    @property
    def expected_usd(self) -> tuple[float, float] | None:
        rate, most = cost.usd_per_hour(self.workload), self.workload.compute.max_hours
        if rate is None or not self.duration:
            return None
        short, long = (min(hours, most) for hours in self.duration.hours)
        return round(short * (self.spot_usd_per_hour or rate), 2), round(long * rate, 2)

    @property
    def cannot_finish(self) -> bool:
        """Whether its hours end it unfinished, even at the fast end. Each attempt has continued the last."""
        if not (self.duration and self.work):
            return False
        experiment, compute = self.workload.run.experiment, self.workload.compute
        may_end_sooner = experiment.eval.patience or (self.work.bounded and not experiment.train.max_steps)
        return not may_end_sooner and self.duration.least_hours > compute.max_hours * compute.attempt

    def as_json(self) -> dict[str, Any]:
        workload = self.workload
        facts: dict[str, Any] = {
            "run": workload.run.id,
            "environment": workload.target.name,
            "kind": workload.kind,
            "pool": workload.pool,
            "nodes": workload.compute.nodes,
            "processes_per_node": workload.processes,
            "swept": workload.run.swept,
            "fit": self.verdict,
            "no_forecast": self.no_forecast,
            "usd_per_hour": cost.usd_per_hour(self.workload),
            "spot_usd_per_hour": self.spot_usd_per_hour,
            "expected_usd": self.expected_usd,
            "ceiling_usd": self.ceiling_usd,
            "download_bytes": self.downloads,
        }
        if not (self.fit and self.work):
            return facts
        return facts | {
            "layout": {"precision": self.fit.footprint.precision, **asdict(self.fit.layout)},
            "device_bytes_by_part": self.fit.need.parts,
            **{
                f"{name}_bytes": {"needed": use.needed, "available": use.available}
                for name, use in self.fit.uses.items()
            },
            "rows": self.work.rows,
            "steps": self.work.steps,
            "tokens": self.work.tokens,
            "rows_cut": self.work.cut,
            "chosen": self.work.chosen,
            "hours": self.duration and self.duration.hours,
            "hours_by_phase": self.duration and self.duration.phases,
            "assumptions": self.duration.assumptions if self.duration else [],
        }


def local_work(run: Run, models: ModelFinder) -> TrainingWork | None:
    """Counts the work of a run that has no environment. Only rows in the workspace need its model."""
    if not (run.experiment.uses_trainer and run.recipe):
        return None
    if any(location in run.inputs for _, location in run.recipe.data.locations()):
        with suppress(NoForecast):
            return _work_of(run, run.recipe, models.of(run))
    return _work_of(run, run.recipe, None)


def _work_of(run: Run, recipe: Recipe, model: SizedModel | None) -> TrainingWork:
    if recipe.generates:
        return prompts_of(run, recipe, model)
    return work_of(run, with_teachers_rows(run, recipe), model)


def _with_tower(model: SizedModel, run: Run, file: str, line: int) -> SizedModel:
    """Returns the model with its vision tower in use. The file and the line are of a row with an image."""
    if not model.tower:
        message = f"has an image, but '{run.experiment.model}' takes none; name a model with a vision tower"
        raise BadInput(Problem(message, file=file.removeprefix(f"{run.root}/"), line=line))
    return replace(model, shape=replace(model.shape, tower=model.tower))


def forecasts_in(target: Target, runs: Iterable[Run], *, offline: bool = False) -> dict[str, Forecast]:
    runs = list(runs)
    models, finished = ModelFinder(offline=offline, runs=runs), finished_runs(target, offline)
    return {run.id: Forecast.of(Workload(target, run), models, finished) for run in runs}


def ceilings_in(target: Target, runs: Iterable[Run]) -> dict[str, Forecast]:
    """Returns forecasts that have only what follows from the files, and so refuse nothing."""
    return {run.id: Forecast(Workload(target, run), no_forecast="--no-forecast was given") for run in runs}
