"""Shards a model's weights one by one as they load, so that no rank ever holds them all.

transformers does that by itself only for ZeRO-3, and only for weights that need no unpacking.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from trainer.distributed.fsdp import made_whole
from trainer.distributed.sharding import decoder_layers, strategy_for
from trainer.internals.deepspeed import is_partitioned
from trainer.internals.fsdp import after_each_weight, around_each_new_adapter
from trainer.model.origin import StartingModel
from trainer.sizing.layout import Layout
from trainer.sizing.model_shape import UNPACKED
from trainer.spec import Recipe

PLAIN_INITIALISATIONS = True, False, "gaussian"  # PEFT's others, such as PiSSA, read the weights


def is_packed(origin: StartingModel) -> bool:
    return (getattr(origin.config, "quantization_config", None) or {}).get("quant_method") in UNPACKED


def loading_in_shards(recipe: Recipe, layout: Layout, origin: StartingModel) -> AbstractContextManager[None]:
    """Within, a rank keeps only its part of the layers' matrices. Embeddings and towers stay whole."""
    if not (layout.gathers_by_layer or (layout.gathers_by_module and is_packed(origin))):
        return nullcontext()
    strategy = strategy_for(layout.sharding)
    copied = (origin.adapter or recipe.lora).modules_to_save or ()  # by PEFT, which needs their values

    @cache
    def in_layers(model: Any) -> set[Any]:
        return {module for layer in decoder_layers(model) for module in layer.modules()}

    def keep_shard(model: Any, name: str) -> None:
        path, _, own = name.rpartition(".")
        module = model.get_submodule(path)
        weight = getattr(module, own)
        is_matrix = isinstance(weight, torch.nn.Parameter) and weight.ndim > 1 and not weight.is_meta
        if is_matrix and module in in_layers(model) and not any(f"{each}." in name for each in copied):
            strategy.keep_shard(weight, layout)

    return after_each_weight(keep_shard)


def adapting_shards(recipe: Recipe, layout: Layout, origin: StartingModel) -> AbstractContextManager[None]:
    """Within, a layer is whole while it gets an adapter that begins from its weights, as DoRA does."""
    reads_weights = recipe.lora.dora
    if earlier := origin.adapter:
        reads_weights = earlier.use_dora or earlier.init_lora_weights not in PLAIN_INITIALISATIONS
    if not (reads_weights and layout.gathers_by_layer):
        return nullcontext()
    return around_each_new_adapter(partial(made_whole, layout=layout))


def merge_into_shards(adapted: Any, layout: Layout) -> None:
    """Merges the adapters of layers that are loaded in shards, one layer at a time."""
    for layer in decoder_layers(adapted) if layout.gathers_by_layer else ():
        with made_whole(layer, layout):
            for module in layer.modules():
                if isinstance(module, LoraLayer):
                    module.merge()


def keep_shards(model: Any, layout: Layout) -> None:
    """Keeps only this rank's part of each weight that is still whole."""
    strategy = strategy_for(layout.sharding)
    for weight in model.parameters():
        if not is_partitioned(weight):
            strategy.keep_shard(weight, layout)
