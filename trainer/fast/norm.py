"""RMS norms in one step each way. transformers' take eight, and keep two fp32 copies of their input."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from trainer.fast.precision import computed_in


def fuse_norms(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__.endswith("RMSNorm"):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, x: torch.Tensor) -> Any:
    gemma = type(layer).__name__.startswith("Gemma")  # whose weights are offsets from 1
    weight, epsilon = (
        (1 + layer.weight.float(), layer.eps) if gemma else (layer.weight, layer.variance_epsilon)
    )
    if x.device.type == "cpu":
        return _Norm.apply(x, weight, epsilon).to(computed_in(x))
    wider = torch.promote_types(x.dtype, weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        normed = torch.nn.functional.rms_norm(x.to(wider), x.shape[-1:], weight.to(wider), epsilon)
    return normed.to(computed_in(x))


class _Norm(torch.autograd.Function):
    """A processor has no kernel for this norm, but the layer norm's backward pass differs in one term."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        wide = x.to(torch.float32, copy=True)
        factor = (
            torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + epsilon
        ).rsqrt()
        ctx.save_for_backward(x, weight, factor)
        return wide.mul_(factor).mul_(weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        weight, d_output, wanted = weight.float(), d_output.float(), [True, ctx.needs_input_grad[1], False]
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_output, x.float(), x.shape[-1:], torch.zeros_like(factor), factor, weight, None, wanted
        )
        d_x.add_((d_output @ (weight / len(weight)))[..., None] * factor)  # the term that centres its input
        return d_x.to(x.dtype), d_weight, None
