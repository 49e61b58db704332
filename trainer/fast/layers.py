"""Fuses norms, gates and rotary embeddings into one step each, where transformers takes up to eight."""

import math
from collections.abc import Collection
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from trainer.fast.linear import computed_in
from trainer.fast.lora import call_on_remade
from trainer.fast.native import call
from trainer.internals.transformers import wrap_rotary_embedding
from trainer.spec.families import Family

# Each is x * sigmoid(a * x + b * x**3).
_GELU = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
ACTIVATIONS = {"SiLUActivation": (1.0, 0.0), "SiLU": (1.0, 0.0), "GELUTanh": _GELU}


def fuse_layers(model: Any, native: bool, proven: Collection[str] = ()) -> None:
    """Takes the `native` kernels, or those of Liger's that are `proven`. A norm can also take PyTorch's."""
    family = Family.of(model.config.get_text_config().model_type)
    fuses_rotation = family.architecture.rotates_together and (native or "rotation" in proven)
    for layer in model.modules():
        kind = type(layer).__name__
        if kind.endswith("RMSNorm") and hasattr(layer, "weight"):
            layer.forward = partial(_norm, layer, family.offset_norms, native, "norm" in proven)
        elif hasattr(layer, "gate_proj") and type(layer.act_fn).__name__ in ACTIVATIONS:
            if native or "gate" in proven:
                layer.forward = partial(_gated if native else _gated_by_liger, layer)
        elif kind.endswith("Attention") and fuses_rotation:
            wrap_rotary_embedding(layer, partial(_rotate, native))


@cache
def liger() -> Any:
    """Imported only for a GPU, since it needs Triton."""
    return import_module("trainer.fast.liger")


def _norm(layer: Any, offset: bool, native: bool, by_liger: bool, x: torch.Tensor) -> Any:
    epsilon = float(layer.eps if hasattr(layer, "eps") else layer.variance_epsilon)
    if by_liger and x.dim() <= 3:  # PyTorch's is better at a norm for each head
        return liger().norm(x, layer.weight, epsilon, float(offset)).to(computed_in(x))
    weight = 1 + layer.weight.float() if offset else layer.weight
    if native:
        return _Norm.apply(x.contiguous(), weight.to(torch.float32, copy=True), epsilon, computed_in(x))
    wider = torch.promote_types(x.dtype, weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        normed = torch.nn.functional.rms_norm(x.to(wider), x.shape[-1:], weight.to(wider), epsilon)
    return normed.to(computed_in(x))


def _gated(layer: Any, x: torch.Tensor) -> Any:
    gate, up = layer.gate_proj(x).contiguous(), layer.up_proj(x).contiguous()
    return layer.down_proj(_Gate.apply(gate, up.to(gate.dtype), ACTIVATIONS[type(layer.act_fn).__name__]))


def _gated_by_liger(layer: Any, x: torch.Tensor) -> Any:
    gate, up = layer.gate_proj(x), layer.up_proj(x)
    make = partial(liger().gate, ACTIVATIONS[type(layer.act_fn).__name__] == _GELU)
    return call_on_remade(layer.down_proj, make, gate, up.to(gate.dtype))


def _rotate(
    native: bool, own: Any, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> Any:
    if len(query) > 1 or cos.shape[-1] != query.shape[-1]:  # not packed, or turned only in part
        return own(query, key, cos, sin)
    if not native:
        return liger().rotate(query, key, cos, sin)
    cos, sin = cos.float().contiguous(), sin.float().contiguous()
    return [_Rotation.apply(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (query, key)]


def _rows(x: torch.Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


class _Norm(torch.autograd.Function):
    """RMSNorm, by our kernel for a CPU."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype) -> Any:
        output, factors = torch.empty_like(x, dtype=dtype), weight.new_empty(x.shape[:-1])
        call("norm", x, weight, output, factors, *_rows(x), epsilon, x.dtype, dtype)
        ctx.save_for_backward(x, weight, factors)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        x, weight, factors = ctx.saved_tensors
        d_x, types = torch.empty_like(x), (x.dtype, d_output.dtype)
        parts = weight.new_zeros(torch.get_num_threads(), len(weight)) if ctx.needs_input_grad[1] else None
        call("norm_back", x, weight, d_output.contiguous(), factors, d_x, parts, *_rows(x), *types)
        return d_x, None if parts is None else parts.sum(dim=0), None, None


class _Gate(torch.autograd.Function):
    """An MLP's gated activation, by our kernel for a CPU."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: tuple[float, float]) -> Any:
        output, ctx.activation = torch.empty_like(gate), activation
        call("gated", gate, up, output, *_rows(gate), *activation, gate.dtype)
        ctx.save_for_backward(gate, up)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        gate, up = ctx.saved_tensors
        found = torch.empty_like(gate), torch.empty_like(up)
        call("gated_back", gate, up, d_output.contiguous(), *found, *_rows(gate), *ctx.activation, gate.dtype)
        return *found, None


class _Rotation(torch.autograd.Function):
    """The rotary position embedding, by our kernel for a CPU."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _turned(d_output, cos, sin, -1.0), None, None


def _turned(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: float) -> torch.Tensor:
    output = x.new_empty(x.shape)
    call("rotate", x.contiguous(), cos, sin, output, *x.shape[1:], direction, x.dtype)
    return output
