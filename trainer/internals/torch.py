"""Uses torch's private parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# Where each row's queries begin and the last one's end, the same for the keys, and the most of each in a row.
Bounds = tuple[torch.Tensor, torch.Tensor, int, int]
CAUSAL_FROM_BOTTOM_RIGHT = 2


def cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def flash_attention(tensors: Sequence[torch.Tensor], bounds: Bounds, window: int, scale: float) -> Any:
    """Calls FlashAttention 2 on causal rows of any lengths, whose queries may be only their last tokens.

    Returns the output, the scores' log-sum-exp by heads and tokens, and the state of its random draws.
    `varlen_attn` is this behind a Python operator, which costs more time than a short row's attention.
    """
    attend = torch.ops.aten._flash_attention_forward
    output, log_totals, *draws, _ = attend(*tensors, *bounds, 0.0, True, False, scale=scale, **_sides(window))
    return output, log_totals, draws


def flash_attention_backward(
    tensors: Sequence[torch.Tensor], draws: Sequence[torch.Tensor], bounds: Bounds, window: int, scale: float
) -> Any:
    """`tensors` are the output's gradient, the three inputs, the output and its log-sum-exp."""
    backward = torch.ops.aten._flash_attention_backward
    return backward(*tensors, *bounds, 0.0, True, *draws, scale=scale, **_sides(window))


def _sides(window: int) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def efficient_attention(tensors: Sequence[torch.Tensor], bounds: Bounds, scale: float) -> Any:
    """Does the same in fp32 and on a T4. Each head needs keys and values of its own.

    The operator also takes a window, but torch doesn't pass that on to its backward pass.
    """
    batched, attend = (tensor[None] for tensor in tensors), torch.ops.aten._efficient_attention_forward
    return attend(*batched, None, *bounds, 0.0, CAUSAL_FROM_BOTTOM_RIGHT, True, scale=scale)[0][0]


def prepacked_linear(weight: torch.Tensor, bias: torch.Tensor | None, rows: int) -> Callable[[Any], Any]:
    """Returns a linear layer for a CPU, with a copy of the weight laid out for about so many rows."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
