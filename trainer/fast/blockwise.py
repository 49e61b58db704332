"""Causal attention from plain matrix products, a block of queries at a time.

On a processor this is faster than PyTorch's own kernel. It also takes a window and a cap on the scores. The
scores are computed again in the backward pass, so memory grows in proportion to a row's length.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from trainer.fast.packing import Span

QUERIES = {"cpu": 128, "cuda": 1024}  # in a block


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None
    cap: float | None


class Blockwise(torch.autograd.Function):
    """Takes and gives tensors of slots by heads by features."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        spans: list[Span],
        scoring: Scoring,
    ) -> torch.Tensor:
        ctx.spans, ctx.scoring = spans, scoring
        ctx.save_for_backward(query, key, value)
        output = torch.zeros_like(query)
        for queries, keys in _blocks(spans, scoring.window, query.device):
            q, k, v = _by_key_head(key, query[queries], key[keys], value[keys])
            weights, _ = _weights(q, k, queries, keys, scoring)
            _put(output[queries], torch.bmm(weights, v))
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        d_query = torch.zeros_like(query)
        d_key, d_value = torch.zeros((2, key.shape[1], len(key), key.shape[2]), device=key.device)
        for queries, keys in _blocks(ctx.spans, ctx.scoring.window, query.device):
            q, k, v, d = _by_key_head(key, query[queries], key[keys], value[keys], d_output[queries])
            weights, capped = _weights(q, k, queries, keys, ctx.scoring)
            d_scores = torch._softmax_backward_data(torch.bmm(d, v.mT), weights, -1, weights.dtype)
            if capped is not None:
                d_scores = torch.ops.aten.tanh_backward(d_scores, capped)
            _put(d_query[queries], _product(d_scores, k, ctx.scoring.scale))
            d_key[:, keys].add_(_product(d_scores.mT, q, ctx.scoring.scale))
            d_value[:, keys].add_(torch.bmm(weights.mT, d))
        return d_query, d_key.to(key.dtype).transpose(0, 1), d_value.to(key.dtype).transpose(0, 1), None, None


def _blocks(spans: list[Span], window: int | None, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """The slots of some queries, and of all keys that they see."""
    size = QUERIES[device.type]
    for span in spans:
        for first in range(span.start + span.shared // size * size, span.end, size):
            end = min(first + size, span.end)
            yield slice(first, end), slice(max(span.start, first - window) if window else span.start, end)


def _by_key_head(key: torch.Tensor, *tensors: torch.Tensor) -> Iterator[torch.Tensor]:
    """The query heads that share a key head become further rows of its matrix."""
    _, heads, features = key.shape
    for tensor in tensors:
        yield tensor.reshape(len(tensor), heads, -1).transpose(0, 1).reshape(heads, -1, features).contiguous()


def _put(target: torch.Tensor, by_key_head: torch.Tensor) -> None:
    slots, heads = len(target), len(by_key_head)
    target.view(slots, heads, -1).copy_(by_key_head.view(heads, slots, -1).transpose(0, 1))


def _product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=scale)


def _weights(
    q: torch.Tensor, k: torch.Tensor, queries: slice, keys: slice, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The attention's weights; and under a cap, the scores as a share of it."""
    scores, capped = _product(q, k.mT, scoring.scale / (scoring.cap or 1)), None
    if scoring.cap:
        capped = scores.tanh_()
        scores = capped * scoring.cap
    count, earlier = queries.stop - queries.start, queries.start - keys.start
    grid = scores.view(len(scores), count, -1, earlier + count)
    grid[..., earlier:].add_(_hidden(count, scores.dtype, scores.device)[0])
    if scoring.window and (past := earlier + count - scoring.window) > 0:
        # The last queries no longer see the first keys.
        grid[:, -past:, :, :past].add_(_hidden(past, scores.dtype, scores.device)[1])
    return scores.softmax(dim=-1, dtype=scores.dtype), capped


@lru_cache(maxsize=32)
def _hidden(size: int, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Masks to add: for what is above the diagonal, and for the rest."""
    square = torch.full((size, size), -torch.inf, dtype=dtype, device=device)
    return square.triu(1)[:, None], square.tril()[:, None]
