"""Sets up 8-bit AdamW. The embeddings' moments keep 32 bits: a rare token's would be rounded to nothing."""

from typing import Any

import torch
from transformers import TrainerCallback

from trainer.distributed.sharding import ShardingStrategy


def use_8bit_adamw(task: Any) -> None:
    """Call it once the model is sharded."""
    from trainer.internals.adamw_8bit import MixedAdamW

    _, options = task.get_optimizer_cls_and_kwargs(task.args)
    options = {key: options[key] for key in ("lr", "betas", "eps")}
    # The embeddings get groups of their own, since ZeRO gives the optimizer one tensor for a group.
    task.optimizer_cls_and_kwargs = MixedAdamW, options | {"apart": _tables(task.model)}
    task.add_callback(_KeepTablesIn32Bits(task.strategy))


def _tables(model: torch.nn.Module) -> set[torch.Tensor]:
    return {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}


class _KeepTablesIn32Bits(TrainerCallback):
    """The callback that names the embeddings' tensors to the optimizer, once a sharding has made them."""

    def __init__(self, strategy: ShardingStrategy) -> None:
        self.strategy = strategy

    def on_train_begin(self, *_: Any, **context: Any) -> None:
        model, optimizer = context["model"], context["optimizer"].optimizer
        trained = [table for table in _tables(model) if table.requires_grad]
        buffers = (buffer for _, _, _, buffer, _ in self.strategy.fragments(optimizer, trained))
        self.strategy.adamw(optimizer).in_32_bits.update(buffers)
