"""Builds a task's trainer from the recipe, the model and the data."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from transformers import PreTrainedConfig

from trainer.distributed import ranks
from trainer.distributed.offload import offload_activations
from trainer.distributed.sharding import strategy_for
from trainer.errors import BadInput, Problem
from trainer.fast.experts import unfold_experts
from trainer.fast.forward import keep_freed_memory, speed_up
from trainer.model.loading import load_for_training
from trainer.model.origin import StartingModel
from trainer.model.plan import ExecutionPlan
from trainer.model.sharded_loading import adapting_shards, loading_in_shards
from trainer.model.trained import set_up_generation
from trainer.sizing.layout import suits_own_head
from trainer.spec import Recipe
from trainer.spec.tasks import TRACKING
from trainer.tasks.base import Task
from trainer.tasks.eight_bits import use_8bit_adamw
from trainer.tasks.sft import SftWithImages
from trainer.tasks.state import TrainingState
from trainer.tokenize import TokenizedDataset


def make_task(
    state: TrainingState,
    origin: StartingModel,
    tokenizer: Any,
    data: TokenizedDataset,
    trackers: dict[str, Any],
    scratch: Path,
) -> Task:
    """Loads the model. `trackers` are further arguments of TRL's config."""
    recipe, plan = state.recipe, state.plan
    kind: type[Task] = SftWithImages if data.image_encoder else resolve_name(recipe.task_spec.trainer)
    arguments = trl_arguments(recipe, plan, origin.config, state.order.steps, scratch) | trackers
    # Before the model is loaded, which ZeRO-3 does in shards.
    config = strategy_for(plan.layout.sharding).configure(
        lambda: kind.config(recipe, origin, arguments), plan.layout
    )
    trl = kind.further_arguments(recipe, plan, origin)
    trl.update(args=config, processing_class=tokenizer, train_dataset=data.train, eval_dataset=data.eval)
    if data.image_encoder:
        trl["image_encoder"] = data.image_encoder
    model, new_adapter = load_for_training(recipe, plan, origin)
    set_up_generation(model, tokenizer)
    try:
        # TRL adds a new adapter, and loads GRPO's reference.
        with adapting_shards(recipe, plan.layout, origin), loading_in_shards(recipe, plan.layout, origin):
            task = kind(state, model=model, peft_config=new_adapter, **trl)
    except ValueError as error:  # TRL's word on arguments that don't go together, or not with this model
        if not recipe.trl.keys() - TRACKING.keys():
            raise
        raise BadInput(Problem(str(error), "trl")) from None
    _set_precision_of_updates(task)
    unfold_experts(task.model)
    _take_fast_path(task)
    origin.name_base_of(task.model)
    if plan.layout.offload_activations:
        offload_activations(task.model)
    task.strategy.shard(task)
    if plan.layout.has_8bit_moments(recipe.train):
        use_8bit_adamw(task)
    elif recipe.train.optimizer == "adamw-8bit":
        ranks.say("AdamW's moments are offloaded, so they keep 32 bits")
    return task


def _set_precision_of_updates(task: Task) -> None:
    if task.recipe.method != "full" and not task.plan.layout.has_master_weights:
        for parameter in task.model.parameters():
            if parameter.requires_grad:  # in 16 bits, whole layers and QLoRA's would lose small updates
                parameter.data = parameter.data.float()


def _take_fast_path(task: Task) -> None:
    recipe, plan, proven = task.recipe, task.plan, task.plan.kernels.proven
    if plan.native:
        keep_freed_memory()
    if plan.packed_attention:
        own_head = (plan.native or bool(proven)) and suits_own_head(recipe.task, plan.layout.sharding)
        multiple = recipe.trl_arguments.get("pad_to_multiple_of")
        temperature = recipe.trl_arguments.get("temperature", 1.0)
        for model in task.models:
            model = task.accelerator.unwrap_model(model)
            speed_up(model, plan.packed_attention, plan.native, own_head, multiple, temperature, proven)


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
