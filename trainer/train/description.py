"""Gathers the fields of `run.json`, and writes and announces them when training begins."""

import os
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from transformers import TrainerCallback

from trainer import variables
from trainer.distributed import ranks, sharding, watchdog
from trainer.internals.transformers import attention_of
from trainer.runs.folder import RunFolder
from trainer.tasks.base import Task

LIBRARIES = "accelerate", "bitsandbytes", "datasets", "deepspeed", "peft", "torch", "transformers", "trl"


def description_of(task: Task, choices: dict[str, Any], wandb_id: str | None) -> dict[str, Any]:
    """Each checkpoint holds a copy, from which a resumed run reads what it must keep."""
    plan = task.plan
    return {
        **choices,
        "recipe": task.recipe.model_dump(mode="json"),
        "wandb_run_id": wandb_id,
        "versions": {library: version(library) for library in LIBRARIES},
        "device": ranks.device().type,
        "hardware": os.environ.get(variables.HARDWARE),
        "world_size": ranks.world_size(),
        "precision": plan.precision,
        "attention": plan.packed_attention or attention_of(task.model),
        "fast_path": bool(plan.packed_attention),
        "kernels": plan.kernels.proven,
        "kernels_replaced": plan.kernels.replaced,
        **asdict(plan.layout),
        "micro_batch_halvings": int(os.environ.get(variables.HALVINGS, 0)),
    }


class Announcer(TrainerCallback):
    """Waits for the model to be on its devices, since only then can its parameters be counted."""

    def __init__(self, task: Task, folder: RunFolder, description: dict[str, Any]) -> None:
        self.task, self.folder, self.description = task, folder, description

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        task, recipe, plan = self.task, self.task.recipe, self.task.plan
        counts = sharding.count_parameters(task.model)
        ranks.on_first(lambda: self.folder.describe({**self.description, "parameters": counts}))
        ranks.say(
            f"{recipe.task} with {recipe.method}: {task.order.steps:,} steps, "
            f"{ranks.world_size()} x {ranks.device().type}, {plan.precision}, {plan.layout.in_words}"
        )
        if task.steps_done:
            ranks.say(f"resuming after step {task.steps_done}")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        watchdog.training.set()
