"""Fuses the output layer and its softmax on a CPU, a few tokens at a time.

On a GPU, TRL's own Triton kernel does this.
"""

from typing import Any

import torch

from trainer.fast.native import call
from trainer.sizing.memory import HEAD_TOKENS


class FusedHead(torch.autograd.Function):
    """The output layer fused with its softmax, on a CPU.

    It gives each token's target's log-probability, the entropy, and whether the target is the likeliest.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        cap: float,
        training: bool,
    ) -> tuple[torch.Tensor, ...]:
        if targets.max() >= len(weight):
            raise IndexError(f"token {targets.max()} is outside the model's vocabulary of {len(weight)}")
        trained = training and ctx.needs_input_grad[1]
        weight = weight.to(hidden.dtype)
        # A frozen layer needs no gradients of the logits later, so the tokens take turns in a small buffer.
        logits = hidden.new_empty(len(hidden) if trained else min(len(hidden), HEAD_TOKENS), len(weight))
        d_hidden, figures = torch.empty_like(hidden), hidden.new_empty(len(hidden), 3, dtype=torch.float32)
        for start in range(0, len(hidden), len(logits)):
            tokens = slice(start, start + len(logits))
            chunk = torch.mm(hidden[tokens], weight.T, out=logits[: len(hidden[tokens])])
            call("score", chunk, targets[tokens], figures[tokens], *chunk.shape, cap, chunk.dtype)
            if training:
                torch.mm(chunk, weight, out=d_hidden[tokens])
        target, total, weighted = figures.T
        ctx.save_for_backward(d_hidden, total, *((logits, hidden) if trained else ()))
        entropy, is_top = total.log() - weighted / total, target == 0
        ctx.mark_non_differentiable(entropy, is_top)
        return target - total.log(), entropy, is_top

    @staticmethod
    def backward(ctx: Any, d_log_probs: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
        d_hidden, total, *trained = ctx.saved_tensors
        factor, d_weight = (-d_log_probs / total)[:, None], None
        if trained:
            d_logits, hidden = trained
            d_weight = d_logits.T @ (hidden * factor).to(hidden.dtype)
        return d_hidden * factor, d_weight, None, None, None
