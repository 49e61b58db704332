"""The output layer and its softmax on a processor, a few tokens at a time, with each logit computed once.

On a GPU, TRL's own Triton kernel does this.
"""

from __future__ import annotations

from typing import Any

import torch

from trainer.memory import HEAD_TOKENS

CACHED_LOGITS = 2**19  # so many are worked on in fp32 at a time


class Head(torch.autograd.Function):
    """For each token: its target's log-probability, the entropy, and whether the target is the likeliest."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        cap: float | None,
        training: bool,
    ) -> tuple[torch.Tensor, ...]:
        trained = training and ctx.needs_input_grad[1]
        weight, piece = weight.to(hidden.dtype), max(1, CACHED_LOGITS // len(weight))
        # A frozen layer needs no slopes later, so the tokens take turns in a small buffer.
        logits = hidden.new_empty(len(hidden) if trained else min(len(hidden), HEAD_TOKENS), len(weight))
        d_hidden, figures = torch.empty_like(hidden), []
        for start in range(0, len(hidden), len(logits)):
            tokens = slice(start, start + len(logits))
            chunk = torch.mm(hidden[tokens], weight.T, out=logits[: len(hidden[tokens])])
            pieces = zip(chunk.split(piece), targets[tokens, None].split(piece), strict=True)
            figures += [_score(*piece, cap) for piece in pieces]
            if training:
                torch.mm(chunk, weight, out=d_hidden[tokens])
        target, total, weighted = torch.cat(figures).T
        ctx.save_for_backward(d_hidden, total, *((logits, hidden) if trained else ()))
        entropy, is_top = total.log() - weighted / total, target == 0
        ctx.mark_non_differentiable(entropy, is_top)
        return target - total.log(), entropy, is_top

    @staticmethod
    def backward(ctx: Any, d_log_probs: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
        d_hidden, total, *trained = ctx.saved_tensors
        factor, d_weight = (-d_log_probs / total)[:, None], None
        if trained:
            slopes, hidden = trained
            d_weight = slopes.T @ (hidden * factor).to(hidden.dtype)
        return d_hidden * factor, d_weight, None, None, None


def _score(logits: torch.Tensor, targets: torch.Tensor, cap: float | None) -> torch.Tensor:
    """With the largest logit at 0: the target's, the sum of exponentials, and that sum weighted by logit.

    The logits are replaced by the loss's slopes, times that sum.
    """
    scores = logits.float()
    if cap:
        capped = (scores / cap).tanh_()
        scores = capped * cap
    scores.sub_(scores.amax(dim=1, keepdim=True))
    slopes, target = scores.exp(), scores.gather(1, targets)
    total, weighted = slopes.sum(dim=1, keepdim=True), scores.mul_(slopes).sum(dim=1, keepdim=True)
    slopes.scatter_add_(1, targets, -total)
    logits.copy_(torch.ops.aten.tanh_backward(slopes, capped) if cap else slopes)
    return torch.cat([target, total, weighted], dim=1)
