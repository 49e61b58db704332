"""Shards a run with DeepSpeed's ZeRO, at stage 2 or 3."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from trainer.distributed import ranks
from trainer.distributed.sharding import ShardingStrategy, gathered, trained_parameters
from trainer.internals.deepspeed import (
    Fragment,
    disable_operators,
    is_partitioned,
    stage_2_fragments,
    stage_3_fragments,
    without_step_hook,
)
from trainer.sizing.memory import Layout
from trainer.sizing.states import LARGEST_GROUP


class Zero2(ShardingStrategy):
    """DeepSpeed's ZeRO at stage 2, which shards the gradients and the optimizer."""

    def configure(self, make_config: Callable[[], Any], layout: Layout) -> Any:
        """Does what transformers' `deepspeed` argument does, which itself works with GPUs only."""
        ranks.require_group()
        import deepspeed

        disable_operators()
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)  # before TRL's config is made
        config, zero = make_config(), HfTrainerDeepSpeedConfig(_config(layout))
        zero.trainer_config_process(config)
        vars(config).update(hf_deepspeed_config=zero, deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=zero))
        return config

    def regroup(self, optimizer: Any) -> None:
        groups: list[dict[str, Any]] = []
        for group in optimizer.param_groups:
            room = 0
            for parameter in group["params"]:
                if parameter.numel() > room or not room:
                    groups.append(group | {"params": []})
                    room = LARGEST_GROUP * ranks.world_size()
                groups[-1]["params"].append(parameter)
                room -= parameter.numel()
        optimizer.param_groups = groups

    def adamw(self, optimizer: Any) -> Any:
        return optimizer.optimizer

    def fragments(self, optimizer: Any, parameters: list[Any]) -> Iterable[Fragment]:
        return stage_2_fragments(optimizer, parameters)

    def load_weights(self, model: torch.nn.Module, fill: Callable[[torch.Tensor, str], None]) -> None:
        for name, parameter in trained_parameters(model):
            with gathered(parameter, modify=True):
                if not is_partitioned(parameter) or ranks.rank() == 0:
                    fill(parameter.data.view(-1), name)


class Zero3(Zero2):
    """DeepSpeed's ZeRO at stage 3, which shards the weights too."""

    def regroup(self, optimizer: Any) -> None:
        """ZeRO-3 divides its groups by itself."""

    def keep_shard(self, parameter: torch.nn.Parameter, layout: Layout) -> None:
        from deepspeed import zero

        holder = torch.nn.ParameterList([parameter])
        host = "cpu" if layout.offload else None
        pinned = layout.offload and ranks.on_gpu()
        zero.Init(holder, remote_device=host, pin_memory=pinned, dtype=parameter.dtype)

    def generating(self, model: torch.nn.Module, whole: bool) -> AbstractContextManager[None]:
        return without_step_hook(model) if whole else nullcontext()

    def fragments(self, optimizer: Any, parameters: list[Any]) -> Iterable[Fragment]:
        return stage_3_fragments(optimizer, parameters, ranks.rank())


def _config(layout: Layout) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": 2, "reduce_bucket_size": "auto", "overlap_comm": ranks.on_gpu()}
    host = {"device": "cpu", "pin_memory": ranks.on_gpu()}
    if layout.shards_weights:
        zero.update(stage=3, stage3_prefetch_bucket_size="auto", stage3_param_persistence_threshold="auto")
    if layout.offload:
        zero["offload_optimizer"] = host
    if layout.offload and layout.shards_weights:
        zero["offload_param"] = host
    return {
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # the same optimizer under every sharding
        "data_types": {"grad_accum_dtype": "fp32"},  # or more micro-batches would mean more rounding
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }
