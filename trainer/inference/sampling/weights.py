"""Casts the trained weights once for all of a step's tokens.

In 16 bits an adapter isn't merged: most of a small update would be rounded away, and the completions
would come from another model than the one that is trained on them.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch.nn.functional import linear

from trainer.fast.experts import with_fixed_updates
from trainer.internals.torch import prepacked_linear

USUAL_ROWS = 32


@contextmanager
def cast_once(model: torch.nn.Module, dtype: torch.dtype, prepack: bool = False) -> Iterator[None]:
    """Within, linear layers compute with copies. The model's own weights are never written to.

    `prepack` is for a CPU in fp32, which would otherwise rearrange every weight again for each token.
    """
    layers = (layer for name, layer in model.named_modules() if not re.search(r"\.(base_layer|lora_)", name))
    forwards = {layer: new for layer in layers if (new := _forward(layer, dtype, prepack))}
    earlier = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, own in earlier.items():
            del vars(layer)["forward"]
            if own:
                vars(layer)["forward"] = own


def _forward(layer: Any, dtype: torch.dtype, prepack: bool) -> Callable[..., torch.Tensor] | None:
    if prepack and type(layer) is torch.nn.Linear:
        return prepacked_linear(layer.weight, layer.bias, USUAL_ROWS)
    if type(layer) is torch.nn.Linear and layer.weight.requires_grad and layer.weight.dtype != dtype:
        return partial(linear, weight=layer.weight.to(dtype), bias=layer.bias)
    if isinstance(layer, ParamWrapper):
        return with_fixed_updates(layer)
    if not isinstance(layer, LoraLayer):
        return None
    adapted: Any = layer
    name, *others = adapted.active_adapters
    if others or adapted.lora_variant or name not in adapted.lora_A or adapted.lora_bias[name]:
        return None
    down, up = adapted.lora_A[name].weight, adapted.lora_B[name].weight * adapted.scaling[name]
    base, dropout = adapted.base_layer, adapted.lora_dropout[name]
    if prepack and type(base) is torch.nn.Linear and isinstance(dropout, torch.nn.Identity):
        return prepacked_linear(base.weight.addmm(up, down), base.bias, USUAL_ROWS)
    return partial(_adapted, base, dropout, down.to(dtype).T, up.to(dtype).T)


def _adapted(base: Any, dropout: Any, down: torch.Tensor, up: torch.Tensor, x: torch.Tensor) -> Any:
    rows = x.flatten(0, -2).to(down.dtype)
    return base(rows).addmm_(dropout(rows) @ down, up).unflatten(0, x.shape[:-1])
