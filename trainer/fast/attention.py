"""Attention that keeps packed rows apart, as one of transformers' attention implementations."""

from __future__ import annotations

import sys
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from trainer.fast.blockwise import Blockwise, Scoring
from trainer.fast.packing import Packed, Span
from trainer.fast.precision import computed_in


def keep_rows_apart(model: Any, kernel: str) -> None:
    """`kernel` is eager, sdpa or flash. Rows that aren't packed, as in sampling, keep the model's own."""
    own = model.config._attn_implementation
    eager = sys.modules[type(model).__module__].eager_attention_forward
    name = f"packed_{model.config.model_type}_{own}_{'varlen' if kernel == 'flash' else kernel}"
    AttentionInterface.register(name, partial(_attend, AttentionInterface().get(own, eager), kernel))
    AttentionMaskInterface.register(name, AttentionMaskInterface()[own])
    model.config._attn_implementation = name


def _attend(
    own: Any, kernel: str, module: Any, *tensors: torch.Tensor, packed: Packed | None = None, **options: Any
) -> Any:
    if packed is None:
        return own(module, *tensors, **options)
    dtype = computed_in(tensors[2])
    query, key, value = (
        tensor[0].transpose(0, 1).to(dtype).index_select(0, packed.token_of_slot) for tensor in tensors[:3]
    )
    spans, window, dropout = packed.spans, options.get("sliding_window"), options.get("dropout", 0.0)
    if window and window >= max(span.end - span.start for span in spans):
        window = None
    scoring = Scoring(options["scaling"], window, options.get("softcap"))
    if kernel == "flash" and not (dropout or scoring.cap):
        output = _all_at_once(query, key, value, spans, scoring)
    elif dropout or (kernel != "eager" and not (window or scoring.cap)):
        sizes = [span.end - span.start for span in spans]
        rows = zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
        output = torch.cat([_one_row(*row, scoring, dropout) for row in rows])
    else:
        output = Blockwise.apply(query, key, value, spans, scoring)
    return output.index_select(0, packed.slot_of_token)[None], None


def _one_row(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring, dropout: float
) -> torch.Tensor:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, *_for_each_head(query, key, value)))
    if not (scoring.window or scoring.cap):
        output = scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scoring.scale)
    else:
        scores = q @ k.mT * scoring.scale
        if scoring.cap:
            scores = (scores / scoring.cap).tanh() * scoring.cap
        seen = (
            scores.new_ones(scores.shape[2:], dtype=torch.bool).tril().triu(1 - (scoring.window or len(key)))
        )
        output = drop(scores.masked_fill(~seen, -torch.inf).softmax(dim=-1), dropout).to(v.dtype) @ v
    return output[0].transpose(0, 1)


def _all_at_once(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spans: list[Span], scoring: Scoring
) -> Any:
    """PyTorch's variable-length FlashAttention, which needs a GPU and 16 bits."""
    ends = [0, *(span.end for span in spans)]
    longest = max(end - start for start, end in pairwise(ends))
    bounds = torch.tensor(ends, dtype=torch.int32).to(query.device, non_blocking=True)
    seen = (scoring.window - 1 if scoring.window else -1), 0
    key, value = _for_each_head(query, key, value)
    return varlen_attn(
        query, key, value, bounds, bounds, longest, longest, scale=scoring.scale, window_size=seen
    )


def _for_each_head(query: torch.Tensor, *shared: torch.Tensor) -> list[torch.Tensor]:
    return [
        tensor[:, :, None].expand(-1, -1, query.shape[1] // tensor.shape[1], -1).flatten(1, 2)
        for tensor in shared
    ]
