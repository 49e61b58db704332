"""Moves the inputs of checkpointed layers to host memory until the backward pass needs them."""

from functools import partial
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu

from trainer.distributed.sharding import decoder_layers


def offload_activations(model: torch.nn.Module) -> None:
    """Does what transformers' own option does, which TRL drops whenever it generates or asks a reference."""
    for layer in decoder_layers(model):
        layer.forward = partial(_forward, layer)


def _forward(layer: Any, *inputs: Any, **named: Any) -> Any:
    forward = partial(type(layer).forward, layer)  # of its class as it is now, which FSDP replaces
    if not (layer.gradient_checkpointing and layer.training):
        return forward(*inputs, **named)
    with save_on_cpu(pin_memory=True):  # A checkpointed layer saves nothing but its inputs.
        return forward(*inputs, **named)
