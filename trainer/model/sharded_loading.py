"""Shards a model's weights one by one as they load, so that no rank ever holds them all.

transformers does that by itself only for ZeRO-3, and only for weights that need no unpacking.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from trainer.distributed.sharding import decoder_layers, strategy_for
from trainer.internals.deepspeed import is_partitioned
from trainer.internals.fsdp import after_each_weight
from trainer.model.origin import StartingModel
from trainer.model.plan import ExecutionPlan
from trainer.sizing.layout import Layout
from trainer.sizing.model_shape import UNPACKED
from trainer.spec import Recipe

PLAIN_INITIALISATIONS = True, False, "gaussian"  # PEFT's others, such as PiSSA, read the weights


def is_packed(origin: StartingModel) -> bool:
    return (getattr(origin.config, "quantization_config", None) or {}).get("quant_method") in UNPACKED


@contextmanager
def loading_in_shards(recipe: Recipe, plan: ExecutionPlan, origin: StartingModel) -> Iterator[None]:
    """Within, a rank keeps only its part of the layers' matrices. Embeddings and towers stay whole."""
    layout, earlier = plan.layout, origin.adapter
    if layout.gathers_by_layer:
        is_ours = not _adapter_reads_weights(recipe, earlier)
    else:
        is_ours = layout.gathers_by_module and is_packed(origin)
    if not is_ours:
        yield
        return
    strategy = strategy_for(layout.sharding)
    copied = (earlier or recipe.lora).modules_to_save or ()  # by PEFT, which needs their values

    @cache
    def in_layers(model: Any) -> set[Any]:
        return {module for layer in decoder_layers(model) for module in layer.modules()}

    def keep_shard(model: Any, name: str) -> None:
        path, _, own = name.rpartition(".")
        module = model.get_submodule(path)
        weight = dict(module.named_parameters(recurse=False)).get(own)
        is_matrix = weight is not None and weight.ndim > 1 and not weight.is_meta
        if is_matrix and module in in_layers(model) and not any(f"{each}." in name for each in copied):
            strategy.keep_shard(weight, layout)

    with after_each_weight(keep_shard):
        yield


def _adapter_reads_weights(recipe: Recipe, earlier: Any) -> bool:
    if earlier:
        return bool(earlier.use_dora) or earlier.init_lora_weights not in PLAIN_INITIALISATIONS
    return recipe.lora.dora


def keep_shards(model: Any, layout: Layout) -> None:
    """Keeps only this rank's part of each weight that is still whole."""
    strategy = strategy_for(layout.sharding)
    for weight in model.parameters():
        if not is_partitioned(weight):
            strategy.keep_shard(weight, layout)
