"""Builds a task's trainer from the recipe, the model and the data."""

from pkgutil import resolve_name
from typing import Any

from trainer.data import Prepared
from trainer.distributed.batches import RowOrder
from trainer.distributed.sharding import strategy_for
from trainer.errors import BadInput, Problem
from trainer.model.loading import load_for_training
from trainer.model.origin import Origin
from trainer.model.setup import Setup
from trainer.model.stops import set_up_generation
from trainer.recipe import Recipe
from trainer.recipe.tasks import TRACKING
from trainer.tasks.base import Task

WITH_IMAGES = "trainer.tasks.sft_with_images:SftWithImages"


def make_task(
    recipe: Recipe,
    setup: Setup,
    origin: Origin,
    tokenizer: Any,
    data: Prepared,
    arguments: dict[str, Any],
    order: RowOrder,
    steps_done: int,
) -> Task:
    kind: type[Task] = resolve_name(WITH_IMAGES if data.eyes else recipe.task_spec.trainer)
    # Before the model is loaded, which ZeRO-3 does in shards.
    config = strategy_for(setup.layout.sharding).configure(
        lambda: kind.config(recipe, origin, arguments), setup.layout
    )
    trl = {
        "args": config,
        "processing_class": tokenizer,
        "train_dataset": data.train,
        "eval_dataset": data.eval,
    }
    trl |= kind.further_arguments(recipe, setup, origin) | ({"eyes": data.eyes} if data.eyes else {})
    model, new_adapter = load_for_training(recipe, setup, origin)
    set_up_generation(model, tokenizer)
    try:
        task = kind(recipe, setup, order, steps_done, model=model, peft_config=new_adapter, **trl)
    except ValueError as error:  # TRL's word on arguments that don't go together, or not with this model
        if not recipe.trl.keys() - TRACKING.keys():
            raise
        raise BadInput(Problem(str(error), "trl")) from None
    origin.name_base_of(task.model)
    return task
