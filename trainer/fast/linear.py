"""Runs linear layers through our own kernel, on the CPUs where that beats oneDNN."""

from functools import partial
from typing import Any

import torch

from trainer.fast.native import beats_onednn, call
from trainer.internals.deepspeed import is_partitioned

TOKENS, FEATURES = 32, 64  # our kernels take multiples of these
DEEPEST = 4096  # features summed over; more of them overflow the cache


def whole_tiles(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return not (len(x) % TOKENS or any(size % FEATURES for size in weight.shape))


def takes(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Returns whether `product` can multiply these, and faster."""
    fits = whole_tiles(x, weight) and x.shape[1] <= DEEPEST and weight.is_contiguous()
    return fits and beats_onednn(x.dtype)


def product(
    x: torch.Tensor,
    weight: torch.Tensor,
    transposed: bool,
    narrow: torch.Tensor | None = None,
    adapter: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes x @ weight + narrow @ adapter, or with both weights transposed, casting as it goes."""
    output = x.new_empty(len(x), weight.shape[not transposed])
    sizes = *x.shape, output.shape[1], 0 if adapter is None else adapter.shape[transposed]
    call("linear", x, weight, narrow, adapter, output, *sizes, transposed, x.dtype, weight.dtype)
    return output


def take_over_trained_layers(model: torch.nn.Module) -> None:
    layer: Any
    for name, layer in model.named_modules():
        trained = type(layer) is torch.nn.Linear and layer.weight.requires_grad and ".lora_" not in name
        if trained and layer.bias is None:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, x: torch.Tensor) -> Any:
    rows = x.reshape(-1, x.shape[-1]).to(computed_in(x))
    if is_partitioned(layer.weight) or not takes(rows, layer.weight):  # ZeRO-3 has a step of its own
        return type(layer).forward(layer, x)
    return _TrainedLinear.apply(rows.contiguous(), layer.weight).view(*x.shape[:-1], -1)


class _TrainedLinear(torch.autograd.Function):
    """A linear layer whose weight is trained, by our matrix products for a CPU."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, transposed=True)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = ctx.saved_tensors
        d_output, d_weight = d_output.contiguous(), torch.empty_like(weight, dtype=torch.float32)
        call("outer", d_output, x, d_weight, len(x), *weight.shape, x.dtype)
        if takes(d_output, weight):
            return product(d_output, weight, transposed=False), d_weight
        return d_output @ weight.to(x.dtype), d_weight


def computed_in(tensor: torch.Tensor) -> torch.dtype:
    """The type that a matrix product with this tensor would have here."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
