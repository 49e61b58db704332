"""Chooses the precisions of a merge, so that its result is the model that was scored."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper

from trainer.distributed import ranks
from trainer.model.origin import StartingModel
from trainer.model.plan import DTYPES
from trainer.model.weights import description_beside

LEAST_KEPT = 0.9
SAMPLE = 2**20  # values of each weight


def trained_in(origin: StartingModel) -> torch.dtype:
    """Returns the type in which the adapter's run loaded its base. From another, NF4 rounds differently."""
    return DTYPES[description_beside(origin.source).precision]


def choose_precision(adapted: Any, asked: str | None, of_run: str) -> str:
    """A run applies its adapter beside the weights, so its scores include even an update too small to add."""
    precision = asked or of_run
    if precision == "fp32" or (kept := kept_share(adapted, DTYPES[precision])) >= LEAST_KEPT:
        return precision
    loss = f"{precision} weights keep only {kept:.0%} of this adapter's small update"
    if asked:
        ranks.say(f"warning: {loss}, so the run's scores don't hold for them; fp32 keeps all of it")
        return asked
    ranks.say(f"{loss}, so they are saved in fp32, at twice the size")
    return "fp32"


@torch.no_grad()
def kept_share(adapted: Any, dtype: torch.dtype) -> float:
    """Returns the change of the rounded weights, projected on the update. Noise to either side cancels."""
    kept = whole = 0.0
    layer: Any
    for layer in (each for each in adapted.modules() if isinstance(each, LoraLayer)):
        weight = layer.get_param() if isinstance(layer, ParamWrapper) else layer.get_base_layer().weight
        update = layer.get_delta_weight("default")
        if weight.shape != update.shape:  # The base is stored packed, and stays so.
            continue
        stands_for = max(1, weight.numel() / SAMPLE)
        weight, update = (each.flatten()[:SAMPLE].float() for each in (weight, update))
        change = (weight + update).to(dtype).float() - weight.to(dtype).float()
        kept += stands_for * float(change @ update)
        whole += stands_for * float(update @ update)
    return kept / whole if whole else 1.0
