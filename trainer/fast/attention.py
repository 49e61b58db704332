"""Registers an attention implementation with transformers that keeps packed rows apart."""

import sys
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import dropout as drop
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from trainer.fast.linear import computed_in
from trainer.fast.native import call
from trainer.fast.packing import PackedBatch
from trainer.internals.torch import Bounds, efficient_attention, flash_attention, flash_attention_backward
from trainer.internals.transformers import attention_of, set_attention

ALL_AT_ONCE = "flash", "efficient"  # a GPU's kernels that take all rows in one call
LARGEST_WORKSPACE = 2**29  # bytes
WIDEST_FLASH = 256  # features of a head; Gemma 4 has twice as many in some layers
SINK_FEATURES = 8  # one is used, but the kernels want a multiple of this


@dataclass(frozen=True)
class ScoreOptions:
    """The sliding window, scale and soft cap of attention scores."""

    window: int  # 0 is none
    scale: float
    cap: float  # likewise


def keep_rows_apart(model: Any, kernel: str) -> None:
    """`kernel` is native, eager, sdpa, or of ALL_AT_ONCE. Rows that aren't packed keep the model's own."""
    own = attention_of(model)
    eager = sys.modules[type(model).__module__].eager_attention_forward
    name = f"packed_{model.config.model_type}_{own}_{'varlen' if kernel == 'flash' else kernel}"
    AttentionInterface.register(name, partial(_attend, AttentionInterface().get(own, eager), kernel))
    AttentionMaskInterface.register(name, AttentionMaskInterface()[own])
    set_attention(model, name)


def _attend(
    own: Any,
    kernel: str,
    module: Any,
    *tensors: torch.Tensor,
    packed: PackedBatch | None = None,
    **options: Any,
) -> Any:
    if packed is None:
        return own(module, *tensors, **options)
    dtype = computed_in(tensors[2])
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in tensors[:3])
    longest = max(span.end - span.start for span in packed.spans)
    window, cap, dropout = (options.get(name) or 0 for name in ("sliding_window", "softcap", "dropout"))
    scoring = ScoreOptions(window if window < longest else 0, float(options["scaling"]), float(cap))
    output = attend_packed(kernel, query, key, value, packed, scoring, dropout, options.get("s_aux"))
    return output[None], None


def attend_packed(
    kernel: str,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packed: PackedBatch,
    scoring: ScoreOptions,
    dropout: float,
    sinks: torch.Tensor | None = None,
) -> Any:
    """Each tensor is of tokens, heads and features. A sink is a head's score for attending to nothing."""
    is_too_wide = kernel == "flash" and query.shape[-1] > WIDEST_FLASH
    if is_too_wide or (sinks is not None and kernel != "flash"):
        kernel = "eager" if kernel == "eager" else "sdpa"
    if kernel == "native" and not dropout:
        return _NativeAttention.apply(
            query.contiguous(), key.contiguous(), value.contiguous(), packed, scoring
        )
    if kernel in ALL_AT_ONCE and not (dropout or scoring.cap or _beyond(kernel, query, packed, scoring)):
        assert packed.bounds
        if packed.token_of_key is not None:
            key, value = (tensor.index_select(0, packed.token_of_key) for tensor in (key, value))
        if sinks is not None:
            return _FlashWithSinks.apply(query, key, value, sinks, packed.bounds, scoring)
        if kernel == "flash":
            return flash_attention([query, key, value], packed.bounds, scoring.window, scoring.scale)[0]
        return efficient_attention([query, *_for_each_head(query, key, value)], packed.bounds, scoring.scale)
    sizes = [span.end - span.start for span in packed.spans]
    split = (tensor.index_select(0, packed.token_of_slot).split(sizes) for tensor in (query, key, value))
    rows = (
        _one_row(q, k, v, scoring, dropout, kernel == "eager", sinks) for q, k, v in zip(*split, strict=True)
    )
    return torch.cat(list(rows)).index_select(0, packed.slot_of_token)


class _FlashWithSinks(torch.autograd.Function):
    """FlashAttention with a sink for each head, which only adds a term to the softmax's denominator.

    The kernel's backward pass makes the weights again from the log-sum-exp. Given the one that includes the
    sink, and the output that does, it returns the exact gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor,
        bounds: Bounds,
        scoring: ScoreOptions,
    ) -> Any:
        ctx.task = bounds, scoring.window, scoring.scale
        output, of_keys, ctx.draws = flash_attention([query, key, value], *ctx.task)
        log_totals = torch.logaddexp(of_keys, sinks.float()[:, None]).contiguous()
        output.mul_((of_keys - log_totals).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, log_totals, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        *tensors, output, log_totals, sinks = ctx.saved_tensors
        given = d_output.contiguous(), *tensors, output, log_totals
        d_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - log_totals).exp()
            d_sinks = -(shares * (d_output.float() * output).sum(dim=-1).T).sum(dim=1)
        return *flash_attention_backward(given, ctx.draws, *ctx.task), d_sinks, None, None


class _NativeAttention(torch.autograd.Function):
    """Attention over packed rows, by our kernel for a CPU."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        query, key, value, packed, scoring = inputs
        spans = torch.tensor([(span.start, span.end, span.shared) for span in packed.spans])
        sizes = len(spans), query.shape[1], *key.shape[1:]
        ctx.task = spans, packed.token_of_slot, *sizes, *astuple(scoring), query.dtype
        output, log_totals = torch.zeros_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        call("attend", query, key, value, output, log_totals, *ctx.task)
        ctx.save_for_backward(query, key, value, output, log_totals)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        query, key, *_ = saved = ctx.saved_tensors
        d_query, shared = torch.zeros_like(query), key.new_zeros((2, *key.shape), dtype=torch.float32)
        call("attend_back", *saved, d_output.contiguous(), d_query, *shared, *ctx.task)
        return d_query, *shared.to(key.dtype), None, None


def _one_row(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scoring: ScoreOptions,
    dropout: float,
    eager: bool,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, *_for_each_head(query, key, value)))
    length, seen = len(key), None
    if scoring.window or scoring.cap or eager:
        seen = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (scoring.window or length))
    if sinks is not None:  # as a first token without a value, whose key has a feature of its own
        q, k, v = (pad(tensor, (0, SINK_FEATURES, 1, 0)) for tensor in (q, k, v))
        q[..., -1], k[0, :, 0, -1] = 1, sinks / scoring.scale
        seen = None if seen is None else pad(pad(seen, (0, 0, 1, 0)), (1, 0), value=True)
    if seen is not None and (scoring.cap or eager):
        scores = q @ k.mT * scoring.scale
        if scoring.cap:
            scores = (scores / scoring.cap).tanh() * scoring.cap
        weights = scores.masked_fill(~seen, -torch.inf).softmax(dim=-1, dtype=torch.float32)
        output = drop(weights.to(v.dtype), dropout) @ v
    else:
        output = scaled_dot_product_attention(
            q, k, v, seen, dropout, is_causal=seen is None, scale=scoring.scale
        )
    return (output[0] if sinks is None else output[0, :, 1:, :-SINK_FEATURES]).transpose(0, 1)


def _beyond(kernel: str, query: torch.Tensor, packed: PackedBatch, scoring: ScoreOptions) -> bool:
    """The efficient kernel has no window, and its backward pass sizes every row like the longest."""
    assert packed.bounds
    workspace = 4 * len(packed.spans) * packed.bounds[2] * query[0].numel()
    return kernel == "efficient" and bool(scoring.window or workspace > LARGEST_WORKSPACE)


def _for_each_head(query: torch.Tensor, *shared: torch.Tensor) -> list[torch.Tensor]:
    return [
        tensor[:, :, None].expand(-1, -1, query.shape[1] // tensor.shape[1], -1).flatten(1, 2)
        for tensor in shared
    ]
