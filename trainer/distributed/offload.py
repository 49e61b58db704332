"""Moves the inputs of checkpointed layers to host memory until the backward pass needs them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from trainer.distributed.sharding import decoder_layers

BLOCK_BYTES = 2**26  # Pinned blocks of this size are neither rounded up nor pinned anew for each row.


@dataclass(frozen=True)
class Offloaded:
    """A tensor's copy in host memory. Both copies are queued on the device's stream, so nothing waits."""

    blocks: list[torch.Tensor]
    shape: torch.Size
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Offloaded":
        blocks = [block.to("cpu", copy=True, non_blocking=tensor.is_cuda) for block in _blocks(tensor)]
        return cls(blocks, tensor.shape, tensor.device)

    def restored(self) -> torch.Tensor:
        tensor = self.blocks[0].new_empty(self.shape, device=self.device)
        for target, block in zip(_blocks(tensor), self.blocks, strict=True):
            target.copy_(block, non_blocking=tensor.is_cuda)
        return tensor


def _blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(tensor.detach().reshape(-1), BLOCK_BYTES // tensor.itemsize)


def offload_activations(model: torch.nn.Module) -> None:
    """Does what transformers' own option does, which TRL drops whenever it generates or asks a reference."""
    for layer in decoder_layers(model):
        layer.forward = partial(_forward, layer)


def _forward(layer: Any, *inputs: Any, **named: Any) -> Any:
    forward = partial(type(layer).forward, layer)  # of its class as it is now, which FSDP replaces
    if not (layer.gradient_checkpointing and layer.training):
        return forward(*inputs, **named)
    with saved_tensors_hooks(Offloaded.of, Offloaded.restored):  # It saves nothing but its inputs.
        return forward(*inputs, **named)
