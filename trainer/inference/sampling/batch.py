"""Holds the rows that are sampled together, and passes their tokens through the model."""

from collections import Counter
from itertools import accumulate
from typing import Any

import torch

from trainer.inference.sampling.cache import Cache, PromptPass, TokenPass
from trainer.sizing.sampling import PROMPT_TOKENS

Tokens = tuple[int, ...]


class Batch:
    """Its first `size` rows are still computed. Equal prompts must be neighbours, and the longest first."""

    def __init__(self, model: Any, prompts: list[Tokens], cache: Cache) -> None:
        self.model, self.prompts, self.cache, self.size = model, prompts, cache, len(prompts)
        self.device = model.get_input_embeddings().weight.device
        self.tokens = self._tensor([prompt + prompt[:1] * (cache.slots - len(prompt)) for prompt in prompts])
        self.positions = self._tensor([len(prompt) - 1 for prompt in prompts])
        """Of each row's latest token."""

    def read_prompts(self) -> torch.Tensor:
        """Returns the logits of each row's first token. A prompt is computed once for all its rows."""
        copies, start, logits = Counter(self.prompts), 0, []
        left = list(copies)
        while left:
            slots = len(left[0])
            count = max(1, PROMPT_TOKENS // slots)
            prompts, left = left[:count], left[count:]
            ends = list(accumulate(map(len, prompts)))
            of_row = self._tensor([at for at, prompt in enumerate(prompts) for _ in range(copies[prompt])])
            places = [at * slots + slot for at, prompt in enumerate(prompts) for slot in range(len(prompt))]
            starts, slot_of_token = self._tensor([0, *ends[:-1]]), self._tensor(places)
            token_of_slot = (starts[:, None] + torch.arange(slots, device=self.device)).clamp(
                max=ends[-1] - 1
            )
            rows = slice(start, start := start + len(of_row))
            sampled = PromptPass(self.cache, token_of_slot, slot_of_token, rows, of_row)
            tokens = self._tensor([token for prompt in prompts for token in prompt])
            logits.append(
                self._logits(tokens, slot_of_token % slots, sampled, self._tensor(ends) - 1)[of_row]
            )
        return torch.cat(logits)

    def read_latest(self, slots: int) -> torch.Tensor:
        """Returns the logits of each row's next token. No row has more than `slots` tokens yet."""
        positions = self.positions[: self.size]
        tokens = self.tokens[: self.size].gather(1, positions[:, None])[:, 0]
        return self._logits(tokens, positions, TokenPass(self.cache, positions, slots), 0)

    def append(self, tokens: torch.Tensor) -> None:
        self.tokens[: self.size].scatter_(1, self.positions[: self.size].add_(1)[:, None], tokens[:, None])

    def keep(self, rows: list[int], slots: int) -> list[int]:
        """Drops all other rows, moving as few as it can. Returns the kept ones in their new order."""
        self.size, kept = len(rows), set(rows)
        gaps = [row for row in range(self.size) if row not in kept]
        moved = dict(zip(gaps, (row for row in rows if row >= self.size), strict=True))
        if moved:
            targets, sources = self._tensor(list(moved)), self._tensor(list(moved.values()))
            self.cache.move(sources, targets, slots)
            self.tokens[targets], self.positions[targets] = self.tokens[sources], self.positions[sources]
        return [moved.get(row, row) for row in range(self.size)]

    def _logits(self, tokens: torch.Tensor, positions: torch.Tensor, sampled: Any, kept: Any) -> torch.Tensor:
        logits: torch.Tensor = self.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=tokens.new_empty(1, 1, 0, 0),  # four dimensions pass for a finished mask
            use_cache=False,
            logits_to_keep=kept,
            sampled=sampled,
        ).logits
        return logits[0]

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values).to(self.device, non_blocking=True)
