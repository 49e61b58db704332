"""Fuses a LoRA layer's update into the matrix product, in the run's precision.

PEFT casts the input to the adapter's fp32 and back, and scales and adds in passes of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from trainer.fast.linear import computed_in, product, takes, whole_tiles
from trainer.fast.native import call
from trainer.internals.deepspeed import is_partitioned

SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")  # which are given one input in turn
NARROW = 32  # the greatest rank that our kernel takes, as in native/products.h


@dataclass(frozen=True)
class Recomputation:
    """A recipe to recompute a layer's input, from tensors that the backward pass keeps anyway."""

    make: Callable[..., torch.Tensor]
    sources: Sequence[torch.Tensor]


def fuse_adapters(model: torch.nn.Module, native: bool) -> None:
    for parent in model.modules():
        layers: dict[str, Any] = {
            name: layer for name, layer in parent.named_children() if _is_adapted_linear(layer)
        }
        for layer in layers.values():
            layer.forward = partial(_forward, layer, native, _Siblings([layer]))
            if is_partitioned(layer.base_layer.weight):
                gather_together(layer)
        for names in SIBLINGS:
            siblings = _Siblings([layers[name] for name in names if name in layers])
            for layer in siblings.layers:
                if not (native or is_partitioned(layer.base_layer.weight)):
                    layer.forward = partial(_forward, layer, native, siblings)


def call_on_remade(layer: Any, make: Callable[..., torch.Tensor], *sources: torch.Tensor) -> Any:
    """Returns `layer(make(*sources))`. A fused layer makes its input again rather than keep it."""
    fused = getattr(layer.forward, "func", None) is _forward
    return layer(make(*sources), **({"remade": Recomputation(make, sources)} if fused else {}))


def _is_adapted_linear(layer: Any) -> bool:
    base = layer.base_layer if isinstance(layer, LoraLayer) else None
    return all(type(each).__name__ in ("Linear", "Linear4bit") for each in (layer, base))


def gather_together(layer: Any) -> None:
    """ZeRO-3 gathers a weight when its own module is called, which a fused layer doesn't do."""
    from deepspeed import zero

    for parameter in layer.parameters():
        zero.register_external_parameter(layer, parameter)


def _fusable_adapter(layer: Any) -> str | None:
    name, *others = layer.active_adapters
    plain = others or layer.disable_adapters or layer.merged or layer.lora_variant
    return None if plain or name not in layer.lora_A or layer.lora_bias[name] else str(name)


class _Siblings:
    """LoRA layers that share an input. The first to be called computes the outputs of all."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.waiting: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # an input, and the output for it

    def together_with(self, layer: Any, name: str) -> list[Any]:
        alike = (each for each in self.layers if _fusable_adapter(each) == name)
        return [each for each in alike if each.scaling[name] == layer.scaling[name]]


def _forward(
    layer: Any, native: bool, siblings: _Siblings, x: torch.Tensor, remade: Recomputation | None = None
) -> Any:
    given, output = siblings.waiting.pop(layer, (None, None))
    if given is x:
        return output
    base, name = layer.base_layer, _fusable_adapter(layer)
    decoding = is_four_bits(base) and x.shape[-2] == 1  # for which bitsandbytes has a kernel
    if not name or decoding:
        return type(layer).forward(layer, x)
    rows = x.reshape(-1, x.shape[-1]).to(computed_in(x)).contiguous()
    dropped = layer.lora_dropout[name](rows)
    dropped, scale = None if dropped is rows else dropped.contiguous(), float(layer.scaling[name])
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    if native and _suits_cpu_kernel(rows, base, down):
        output = NarrowLora.apply(rows, dropped, base.weight, base.bias, down, up, scale)
        return output.view(*x.shape[:-1], -1)
    layers = siblings.together_with(layer, name) if dropped is None else [layer]
    adapters = [getattr(each, half)[name].weight for half in ("lora_A", "lora_B") for each in layers]
    bases, remade = [each.base_layer for each in layers], remade if dropped is None else None
    outputs = FusedLora.apply(rows, dropped, remade, bases, scale, *adapters)
    siblings.waiting = {each: (x, y.view(*x.shape[:-1], -1)) for each, y in zip(layers, outputs, strict=True)}
    return siblings.waiting.pop(layer)[1]


def _suits_cpu_kernel(rows: torch.Tensor, base: Any, down: torch.Tensor) -> bool:
    whole = not (is_four_bits(base) or is_partitioned(base.weight))
    return whole and whole_tiles(rows, base.weight) and len(down) <= NARROW and down.dtype == torch.float32


def is_four_bits(base: Any) -> bool:
    return hasattr(base, "quant_state")


def _weight(base: Any, dtype: torch.dtype) -> Any:
    """Is read from the layer at each use, since ZeRO-3 gathers it anew, and 4 bits are unpacked anew."""
    if not is_four_bits(base):
        return base.weight.to(dtype)
    from bitsandbytes.functional import dequantize_4bit

    scales = getattr(base.weight, "quant_state", base.quant_state)  # FSDP's gathered weights have none
    return dequantize_4bit(base.weight.data, scales).to(dtype)


class FusedLora(torch.autograd.Function):
    """The fused forward and backward pass of LoRA layers that share an input, with PyTorch's products.

    Their adapters read it once. An update is written first, and the layer's own product adds to it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        dropped: torch.Tensor | None,
        remade: Recomputation | None,
        bases: Sequence[Any],
        scale: float,
        *adapters: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        """`adapters` are each layer's down-projection, and then each one's up-projection."""
        downs, ups = adapters[: len(bases)], [up.to(x.dtype, copy=True) for up in adapters[len(bases) :]]
        down = ((torch.cat(downs) if downs[1:] else downs[0]) * scale).to(x.dtype)
        adapted = x if dropped is None else dropped
        narrow = adapted @ down.T
        ctx.bases, ctx.scale, ctx.has_dropout = bases, scale, dropped is not None
        ctx.ranks, ctx.make = [len(each) for each in downs], remade and remade.make
        ctx.save_for_backward(narrow, down, *ups, *(remade.sources if remade else [adapted]))
        outputs = []
        for base, own, up in zip(bases, narrow.split(ctx.ranks, dim=1), ups, strict=True):
            update = own @ up.T if base.bias is None else torch.addmm(base.bias.to(x.dtype), own, up.T)
            outputs.append(update.addmm_(x, _weight(base, x.dtype).T))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        narrow, down, *saved = ctx.saved_tensors
        ups, sources = saved[: len(d_outputs)], saved[len(d_outputs) :]
        d_narrow, d_ups = torch.empty_like(narrow), []
        halves = narrow.split(ctx.ranks, dim=1), d_narrow.split(ctx.ranks, dim=1)
        for d_output, up, own, d_own in zip(d_outputs, ups, *halves, strict=True):
            torch.mm(d_output, up, out=d_own)
            d_ups.append(d_output.T @ own)
        d_down = d_narrow.T @ (ctx.make(*sources).flatten(0, -2) if ctx.make else sources[0])
        d_x = d_dropped = None
        if ctx.needs_input_grad[0]:
            d_x = d_narrow @ down
            if ctx.has_dropout:
                d_x, d_dropped = torch.zeros_like(d_x), d_x
            for base, d_output in zip(ctx.bases, d_outputs, strict=True):
                d_x.addmm_(d_output, _weight(base, d_x.dtype))
        return d_x, d_dropped, None, None, None, *(d_down.float() * ctx.scale).split(ctx.ranks), *d_ups


class NarrowLora(torch.autograd.Function):
    """The forward and backward pass of one low-rank LoRA layer on a CPU, each one pass over the tokens."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, dropped, weight, bias, down, up, scale = inputs
        adapted, narrow = x if dropped is None else dropped, x.new_empty(len(x), NARROW)
        ctx.sizes, ctx.has_dropout = (*x.shape, *up.shape, scale, x.dtype), dropped is not None
        ctx.save_for_backward(adapted, down, up, narrow, weight)
        if bias is None and takes(x, weight):
            call("adapt", adapted, down, up, narrow, None, *ctx.sizes)
            return product(x, weight, True, narrow, up)
        output = torch.nn.functional.linear(x, weight, bias)
        call("adapt", adapted, down, up, narrow, output, *ctx.sizes)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        adapted, down, up, narrow, weight = ctx.saved_tensors
        d_output, d_narrow = d_output.contiguous(), torch.empty_like(narrow)
        d_adapter = torch.zeros_like(down), torch.zeros_like(up)
        own = ctx.needs_input_grad[0] and takes(d_output, weight)
        d_x = d_output @ weight.to(d_output.dtype) if ctx.needs_input_grad[0] and not own else None
        d_dropped = torch.zeros_like(adapted) if ctx.needs_input_grad[1] else None
        d_adapted = d_dropped if ctx.has_dropout else d_x
        call("adapt_back", adapted, down, up, narrow, d_output, d_narrow, d_adapted, *d_adapter, *ctx.sizes)
        if own:
            d_x = product(d_output, weight, False, d_narrow, None if ctx.has_dropout else down)
        return d_x, d_dropped, None, None, *d_adapter, None
