"""Fuses a LoRA layer's update into the matrix product, in the run's precision.

PEFT casts the input to the adapter's fp32 and back, and scales and adds in passes of their own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from trainer.fast.adapted import NARROW, FusedLora, NarrowLora, Recomputation, is_four_bits
from trainer.fast.linear import computed_in, whole_tiles
from trainer.internals.deepspeed import is_partitioned

__all__ = ["NARROW", "call_on_remade", "fuse_adapters"]

SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")  # which are given one input in turn


def fuse_adapters(model: torch.nn.Module, native: bool) -> None:
    for parent in model.modules():
        layers: dict[str, Any] = {
            name: layer for name, layer in parent.named_children() if _is_adapted_linear(layer)
        }
        for layer in layers.values():
            layer.forward = partial(_forward, layer, native, _Siblings([layer]))
            if is_partitioned(layer.base_layer.weight):
                _gather_together(layer)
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


def _gather_together(layer: Any) -> None:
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
