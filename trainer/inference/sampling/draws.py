"""Draws each row's next token, after transformers' own processors of the logits."""

from typing import Any

import torch

from trainer.internals.transformers import generation_defaults, logits_processors

# What depends on a row's logits and the set of its tokens alone, and what changes no token.
COVERED = {
    "do_sample", "epsilon_cutoff", "eta_cutoff", "max_new_tokens", "min_p", "remove_invalid_values",
    "renormalize_logits", "repetition_penalty", "suppress_tokens", "temperature", "top_h", "top_k", "top_p",
    "typical_p",
    "bos_token_id", "disable_compile", "max_length", "pad_token_id", "transformers_version", "use_cache",
}  # fmt: skip


def uncovered(config: Any, stops: list[int]) -> list[str]:
    """Returns the settings of a complete generation config that `Draws` would leave out."""
    usual = generation_defaults() | {
        "eos_token_id": stops,
        "output_attentions": False,
        "output_hidden_states": False,
    }
    found = [
        name
        for name, value in config.to_dict().items()
        if value not in (None, usual.get(name)) and name not in COVERED and not name.startswith("_")
    ]
    return found if config.max_new_tokens else [*found, "max_length"]


class Draws:
    def __init__(self, model: Any, config: Any) -> None:
        self.processors, self.greedy = logits_processors(model, config), not config.do_sample

    def __call__(self, seen: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """`seen` holds each row's tokens so far, in any order and any number of times."""
        scores: torch.Tensor = self.processors(seen, logits.float())
        if self.greedy:
            return scores.argmax(dim=-1)
        shares = scores.softmax(dim=-1)
        if not shares.is_cpu:
            return torch.multinomial(shares, 1)[:, 0]
        # `multinomial` draws a number for each word of the vocabulary, which is slow on a CPU.
        totals = shares.cumsum_(dim=-1)
        drawn = torch.searchsorted(totals, (1 - torch.rand(len(totals), 1)) * totals[:, -1:])[:, 0]
        return drawn.clamp_(max=totals.shape[1] - 1)  # after a NaN, which the loss then reports
