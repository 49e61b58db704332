"""Packs a mixture's fused experts into NF4, and unpacks them. Each is rounded as a dense layer would be.

The packed bytes are the module's parameter, under the weight's own name, so that FSDP can shard them. It may
replace that parameter, so the scales are kept on the module, and never on it.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

BLOCK, NESTED_BLOCK = 64, 256  # weights that share a scale, and scales that share one in turn
MOST_AT_ONCE = 2**30  # weights in one call, since bitsandbytes' GPU kernels count them in 32 bits
ALL = slice(None)


@dataclass(frozen=True)
class QuantState:
    """The shape, type and doubly quantised scales of one fused weight. Its tensors have a row an expert."""

    shape: torch.Size
    dtype: torch.dtype
    scales: torch.Tensor
    """In 8 bits, as indices into `code`. They are padded to whole nested blocks."""
    nested_scales: torch.Tensor
    offsets: torch.Tensor
    code: torch.Tensor

    def to(self, device: torch.device) -> "QuantState":
        tensors: dict[str, Any] = {k: v.to(device) for k, v in vars(self).items() if torch.is_tensor(v)}
        return replace(self, **tensors)

    def unpack(self, packed: torch.Tensor, which: slice | torch.Tensor = ALL) -> torch.Tensor:
        """Returns the matrices of the experts that `which` selects."""
        from bitsandbytes.functional import dequantize_blockwise

        codes, size = packed[which], self.shape[1:].numel()
        nested = self.nested_scales[which].flatten()
        scales = dequantize_blockwise(self.scales[which], None, nested, self.code, blocksize=NESTED_BLOCK)
        scales = scales[:, : size // BLOCK] + self.offsets[which]
        count = max(1, MOST_AT_ONCE // size)
        if len(codes) <= count:
            return self._unpack(codes, scales)
        matrices = codes.new_empty(len(codes), *self.shape[1:], dtype=self.dtype)
        for part, *own in zip(matrices.split(count), codes.split(count), scales.split(count), strict=True):
            part.copy_(self._unpack(*own))
        return matrices

    def _unpack(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        blocks: torch.Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            codes.view(-1, 1), scales.flatten(), BLOCK, "nf4", (scales.numel(), BLOCK), self.dtype
        )
        return blocks.view(-1, *self.shape[1:])


def quantise(weight: torch.Tensor) -> tuple[torch.Tensor, QuantState]:
    """Returns a row of bytes for each expert. One is packed at a time, which bounds the temporary copies."""
    from bitsandbytes.functional import quantize_4bit

    packed, states = weight.new_empty(len(weight), weight[0].numel() // 2, dtype=torch.uint8), []
    for row, matrix in zip(packed, weight, strict=True):
        codes, state = quantize_4bit(
            matrix.contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
        )
        row.copy_(codes.flatten())
        states.append(state)
    scales = torch.stack([state.absmax for state in states])
    return packed, QuantState(
        shape=weight.shape,
        dtype=weight.dtype,
        scales=pad(scales, (0, -scales.shape[1] % NESTED_BLOCK)),
        nested_scales=torch.stack([state.state2.absmax for state in states]),
        offsets=torch.stack([state.offset for state in states])[:, None],
        code=states[0].state2.code,
    )


def is_quantised(experts: Any) -> bool:
    return "quant_states" in vars(experts)


def matrices_of(experts: Any, name: str, which: slice | torch.Tensor = ALL) -> torch.Tensor:
    """Returns some experts' matrices of one fused weight, unpacked if it is quantised."""
    weight: torch.Tensor = getattr(experts, name)
    if not is_quantised(experts):
        return weight[which]
    state: QuantState = experts.quant_states[name]
    if state.scales.device != weight.device:  # the module has been moved
        state = experts.quant_states[name] = state.to(weight.device)
    return state.unpack(weight, which)


def as_if_unpacked(layer: Any, name: str) -> torch.Tensor:
    """Returns a weight, or for a quantised one a placeholder of its shape, type and device."""
    weight: torch.Tensor = getattr(layer, name)
    if not (is_quantised(layer) and name in layer.quant_states):
        return weight
    state = layer.quant_states[name]
    return torch.empty((), dtype=state.dtype, device=weight.device).expand(state.shape)
