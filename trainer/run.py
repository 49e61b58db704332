"""A run from its recipe to its result, as each rank goes through it."""

from __future__ import annotations

import os
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trainer import answers, interruption, ranks, sharding, tracking, variables
from trainer.arguments import trl_arguments
from trainer.batches import RowOrder
from trainer.checkpoints.saver import Saver, saved_history
from trainer.checkpoints.store import Store
from trainer.data import prepare
from trainer.errors import BadInput, Problem
from trainer.export import export, model_card
from trainer.hardware import Setup, choose_setup
from trainer.model import Origin, add_stop_tokens, find_origin, load_for_training, load_reference
from trainer.progress import History, Progress
from trainer.recipe import Recipe
from trainer.run_folder import RunFolder
from trainer.tasks.base import Task
from trainer.tokenizer import load_tokenizer

LIBRARIES = "accelerate", "bitsandbytes", "datasets", "deepspeed", "peft", "torch", "transformers", "trl"


def run(recipe: Recipe, folder: RunFolder, scratch: Path) -> None:
    if problems := list(recipe.problems()):
        raise BadInput(*problems)
    store = Store(folder.checkpoints)
    earlier = ranks.on_first(lambda: _earlier_attempt(recipe, folder))
    steps_done = ranks.on_first(store.newest) if earlier else 0
    resumed = earlier if steps_done else {}

    origin = find_origin(recipe.model, recipe.trust_remote_code, resumed.get("model_revision"))
    tokenizer = load_tokenizer(recipe, origin.source)
    data = prepare(recipe, tokenizer)
    ranks.say("\n".join(data.summary()))
    if resumed and resumed["data_fingerprint"] != data.fingerprint:
        message = "has changed since this run began; restore it, or start a new run in another folder"
        raise BadInput(Problem(message, "data"))
    setup = choose_setup(recipe, origin.config, resumed.get("precision"))
    _stop_if_asked()

    task = _make_task(recipe, setup, origin, tokenizer, data, steps_done, folder, scratch)
    description = {
        "run": os.environ.get(variables.RUN),
        "recipe": recipe.model_dump(mode="json"),
        "model_revision": origin.source.revision,
        "data_fingerprint": data.fingerprint,
        "versions": {library: version(library) for library in LIBRARIES},
        "device": ranks.device().type,
        "world_size": ranks.world_size(),
        "precision": setup.precision,
        "attention": task.model.config._attn_implementation,
        **asdict(setup.layout),
    }
    progress = Progress(task, folder, saved_history(store, steps_done))
    for callback in _Begin(task, folder, description), progress, Saver(task, store, progress, scratch):
        task.add_callback(callback)
    _stop_if_asked()
    try:
        task.train()
    finally:
        tracking.copy_events(folder, scratch)

    samples = answers.samples(
        tokenizer, progress.questions, progress.history.answers_before, progress.answer()
    )
    card = model_card(recipe, origin.hub_id, task.order.steps)
    export(task.model, tokenizer, card, setup.dtype, folder.model, scratch)
    ranks.on_first(progress.write)
    ranks.on_first(lambda: _finish(folder, progress.history, samples))


def _earlier_attempt(recipe: Recipe, folder: RunFolder) -> dict[str, Any]:
    earlier = folder.description()
    if earlier and Recipe.model_validate(earlier["recipe"]).result_keys() != recipe.result_keys():
        raise BadInput(
            Problem("holds a run with other settings; choose another folder", file=str(folder.path))
        )
    return earlier


def _stop_if_asked() -> None:
    if ranks.total(interruption.requested.is_set()):
        raise interruption.Interrupted("stopped before training began")


def _make_task(
    recipe: Recipe,
    setup: Setup,
    origin: Origin,
    tokenizer: Any,
    data: Any,
    steps_done: int,
    folder: RunFolder,
    scratch: Path,
) -> Task:
    zero = setup.layout.sharding != "ddp"
    if zero:
        sharding.prepare()
    # Only this task's trainer is imported: each takes seconds.
    kind: type[Task] = getattr(import_module(f"trainer.tasks.{recipe.task}"), recipe.task.title())
    arguments = trl_arguments(
        recipe, setup, origin.config, RowOrder(len(data.train), recipe.train).steps, scratch
    )
    config = kind.config(recipe, arguments | tracking.prepare(recipe, folder, scratch))
    if zero:
        sharding.attach(config, setup.layout)  # before the model is loaded, which ZeRO-3 does in shards
    model, new_adapter = load_for_training(recipe, setup, origin)
    add_stop_tokens(model, tokenizer)
    trl = {"model": model, "peft_config": new_adapter, "args": config, "processing_class": tokenizer}
    if kind.needs_reference(recipe):
        trl["ref_model"] = load_reference(recipe, setup, origin)
    task = kind(recipe, setup, steps_done, train_dataset=data.train, eval_dataset=data.eval or None, **trl)
    origin.name_base_of(task.model)
    return task


class _Begin(TrainerCallback):
    """Describes the run once the model has been put on its devices."""

    def __init__(self, task: Task, folder: RunFolder, description: dict[str, Any]) -> None:
        self.task, self.folder, self.description = task, folder, description

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        task, found = self.task, self.description
        counts = sharding.count_parameters(task.model)
        ranks.on_first(lambda: self.folder.describe({**found, "parameters": counts}))
        choices = [name.replace("_", " ") for name in ("offload", "gradient_checkpointing") if found[name]]
        ranks.say(
            f"{task.recipe.task} with {task.recipe.method}: {task.order.steps:,} steps, "
            f"{found['world_size']} x {found['device']}, "
            + ", ".join([found["precision"], found["sharding"], *choices])
        )
        if task.steps_done:
            ranks.say(f"resuming after step {task.steps_done}")


def _finish(folder: RunFolder, history: History, samples: list[dict[str, str]]) -> None:
    result: dict[str, Any] = {
        "steps": len(history.steps),
        "tokens": sum(line["tokens"] for line in history.steps),
        "seconds": round(sum(line["seconds"] for line in history.steps), 2),
        "loss": history.latest["loss"],
    }
    lines = [answers.show(sample) + "\n" for sample in samples]
    for name in "eval_loss", "eval_reward":
        if name in history.before and name in history.latest:
            before, after = history.before[name], history.latest[name]
            result |= {f"{name}_before": before, f"{name}_after": after}
            lines.append(f"held-out {name.removeprefix('eval_')}: {before:.4f} before, {after:.4f} after")
    folder.finish({**result, "samples": samples})
    print(
        *lines, f"trained for {result['steps']} steps; the result is in {folder.model}", sep="\n", flush=True
    )
