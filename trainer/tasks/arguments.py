"""Translates a recipe into the arguments of TRL's config."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from trainer.distributed import ranks
from trainer.model.setup import Setup
from trainer.recipe import Recipe


def trl_arguments(
    recipe: Recipe, setup: Setup, config: PreTrainedConfig, steps: int, scratch: Path
) -> dict[str, Any]:
    return {
        "output_dir": str(scratch / "trl"),
        "max_steps": steps,
        "learning_rate": recipe.learning_rate,
        "optim": "adamw_torch_fused",
        "seed": recipe.train.seed,
        "bf16": setup.precision == "bf16",
        "fp16": setup.precision == "fp16",
        "use_cpu": not ranks.on_gpu(),
        "activation_checkpointing": setup.layout.gradient_checkpointing,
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
