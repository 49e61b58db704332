"""Builds a task's trainer from the recipe, the model and the data."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from transformers import PreTrainedConfig

from trainer.distributed import ranks
from trainer.distributed.batches import RowOrder
from trainer.distributed.sharding import strategy_for
from trainer.errors import BadInput, Problem
from trainer.model.loading import load_for_training
from trainer.model.origin import Origin
from trainer.model.plan import ExecutionPlan
from trainer.model.stops import set_up_generation
from trainer.spec import Recipe
from trainer.spec.tasks import TRACKING
from trainer.tasks.base import Task
from trainer.tokenize import TokenizedDataset

WITH_IMAGES = "trainer.tasks.sft_with_images:SftWithImages"


def make_task(
    recipe: Recipe,
    plan: ExecutionPlan,
    origin: Origin,
    tokenizer: Any,
    data: TokenizedDataset,
    arguments: dict[str, Any],
    order: RowOrder,
    steps_done: int,
) -> Task:
    kind: type[Task] = resolve_name(WITH_IMAGES if data.image_encoder else recipe.task_spec.trainer)
    # Before the model is loaded, which ZeRO-3 does in shards.
    config = strategy_for(plan.layout.sharding).configure(
        lambda: kind.config(recipe, origin, arguments), plan.layout
    )
    trl = {
        "args": config,
        "processing_class": tokenizer,
        "train_dataset": data.train,
        "eval_dataset": data.eval,
    }
    trl |= kind.further_arguments(recipe, plan, origin) | (
        {"image_encoder": data.image_encoder} if data.image_encoder else {}
    )
    model, new_adapter = load_for_training(recipe, plan, origin)
    set_up_generation(model, tokenizer)
    try:
        task = kind(recipe, plan, order, steps_done, model=model, peft_config=new_adapter, **trl)
    except ValueError as error:  # TRL's word on arguments that don't go together, or not with this model
        if not recipe.trl.keys() - TRACKING.keys():
            raise
        raise BadInput(Problem(str(error), "trl")) from None
    origin.name_base_of(task.model)
    return task


def trl_arguments(
    recipe: Recipe, plan: ExecutionPlan, config: PreTrainedConfig, steps: int, scratch: Path
) -> dict[str, Any]:
    return {
        "output_dir": str(scratch / "trl"),
        "max_steps": steps,
        "learning_rate": recipe.learning_rate,
        "optim": "adamw_torch_fused",
        "seed": recipe.train.seed,
        "bf16": plan.precision == "bf16",
        "fp16": plan.precision == "fp16",
        "use_cpu": not ranks.on_gpu(),
        "activation_checkpointing": plan.layout.gradient_checkpointing,
        "activation_checkpointing_kwargs": {"use_reentrant": False},
        # A vision tower, or remote code's idle experts, get no gradient.
        "ddp_find_unused_parameters": config.get_text_config() is not config or recipe.trust_remote_code,
        "ddp_broadcast_buffers": False,
        # A mixture of experts' balancing loss depends on which rows share a micro-batch.
        "router_aux_loss_coef": 0.0,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        **recipe.trl_arguments,
        **({} if ranks.on_gpu() else {"tf32": None}),  # so that a GPU's run can be rehearsed
    }
