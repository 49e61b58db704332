"""Prepares the gradients of FSDP's shards for the optimizer: unscaled, and clipped by the whole norm."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from trainer.distributed import ranks
from trainer.internals.fsdp import shard_of

SUMMED_AT_ONCE = 2**20  # values; on a CPU, the norm of many more comes out too low in fp32
GROWTH_STEPS = 2000  # without an overflow, after which the scale doubles, as in torch's GradScaler


@dataclass
class LossScaler:
    """fp16's dynamic loss scale, behind GradScaler's interface.

    GradScaler would look for overflows in this rank's shards alone, and needs them on the GPU.
    """

    value: float = 2.0**16
    good_steps: int = 0
    overflowed: bool = False

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self.value

    def step(self, optimizer: torch.optim.Optimizer, _closure: None = None) -> None:
        if self.overflowed:
            optimizer.zero_grad()
        else:
            optimizer.step()

    def update(self) -> None:
        self.good_steps = 0 if self.overflowed else self.good_steps + 1
        if self.overflowed:
            self.value /= 2
        elif self.good_steps % GROWTH_STEPS == 0:
            self.value *= 2

    def get_scale(self) -> float:
        return self.value

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["scale"]


@torch.no_grad()
def hand_over_gradients(
    scaler: LossScaler | None, replicas: int, parameters: Iterable[torch.Tensor], max_norm: float
) -> torch.Tensor:
    """Gives each shard its gradient, and returns their norm over all ranks. Every rank must call this."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and (shard := shard_of(parameter)).numel():
            shard.grad = shard_of(parameter.grad)
            gradients.append(shard.grad)
    parts = (each.view(-1).split(SUMMED_AT_ONCE) if each.is_cpu else [each] for each in gradients)
    own, scale = torch.nn.utils.get_total_norm(chain(*parts)).item(), scaler.value if scaler else 1
    norm = math.sqrt(ranks.total(own * own) / replicas) / scale
    if scaler:
        scaler.overflowed = not math.isfinite(norm)
    if (factor := min(1, max_norm / (norm + 1e-6)) / scale) != 1:
        for gradient in gradients:
            gradient.mul_(factor)
    return torch.tensor(norm)
