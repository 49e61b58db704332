"""Checks by the model's config that it has the layers which `lora.targets` names."""

from contextlib import suppress
from dataclasses import replace

from stacks.config.run import Run
from trainer.errors import Problem
from trainer.spec.training import ALL_LINEAR, target_problems
from tunestack.plan.forecast.models import Models, NoForecast


def wrong_targets(run: Run, models: Models) -> list[Problem]:
    experiment, layers = run.experiment, None
    folder = run.inputs.get(str(experiment.model))
    adapter = folder and (folder.path / "adapter_config.json").is_file()  # which brings its own targets
    if run.parent:
        adapter = any(each.experiment.method != "full" for each in run.parent.runs)
    if not experiment.uses_trainer or experiment.lora.targets == (ALL_LINEAR,) or adapter:
        return []
    with suppress(NoForecast):
        if (shape := models.of(run).shape).adapter:
            return []
        layers = shape.layer_names()
    return [
        replace(p, file=f"experiment {run.name}") for p in target_problems(experiment.lora.targets, layers)
    ]
