"""Samples a completion for each prompt, in as few batches as the cache allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from peft import PeftModel

from trainer import activity
from trainer.distributed import interruption, out_of_memory
from trainer.inference.sampling.batch import Batch, Tokens
from trainer.inference.sampling.cache import Cache, attending_to_cache
from trainer.inference.sampling.draws import Draws, uncovered
from trainer.inference.sampling.replay import Replays
from trainer.inference.sampling.weights import cast_once
from trainer.internals.transformers import complete_generation_config


@dataclass(frozen=True)
class DecodingIntervals:
    tokens: int
    """Are drawn for each row between two looks at them, each of which waits for the device."""
    slots: int
    """Of the cache are attended to in multiples of this."""
    finished: int
    """Rows are dropped once so many have finished..."""
    share: float
    """...and they are this share of the batch."""


# On a GPU each new shape takes a new graph, and a few more rows cost next to nothing.
PACES = {"cpu": DecodingIntervals(1, 1, 1, 0), "cuda": DecodingIntervals(16, 256, 16, 0.5)}
SLOT_MULTIPLE = 16  # or PyTorch's attention pads a copy of the mask in each layer


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Sampler:
    """For the fast path's families, in which only attention looks back at earlier tokens."""

    def __init__(
        self,
        model: Any,
        config: Any,
        stops: list[int],
        dtype: torch.dtype,
        eager: bool,
        prepack: bool = False,
    ) -> None:
        """`config` is what `generate` would be given. A completion ends with the first of `stops`."""
        self.model: Any = model.get_base_model() if isinstance(model, PeftModel) else model
        self.config = complete_generation_config(self.model, config)
        self.stops, self.dtype, self.eager, self.prepack = stops, dtype, eager, prepack
        self.replays: Replays | None = None

    def why_not(self, longest_prompt: int) -> str | None:
        """Returns why only `generate` gives the right completions, or None."""
        if names := uncovered(self.config, self.stops):
            return f"ours has no {', '.join(names)}"
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        usual = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        if (
            rope.get("rope_type") in ("dynamic", "longrope")
            and longest_prompt + self.config.max_new_tokens > usual
        ):
            return f"this model's rotary embeddings change after {usual:,} tokens"
        return None

    @torch.no_grad()
    def sample(self, prompts: list[list[int]], capacity: Callable[[int], int]) -> list[list[int]]:
        """`capacity` says how many rows of a length fit. A signal to stop leaves completions unfinished."""
        completions: list[list[int]] = [[] for _ in prompts]
        left = sorted(range(len(prompts)), key=lambda row: (-len(prompts[row]), prompts[row]))
        with attending_to_cache(self.model), cast_once(self.model, self.dtype, self.prepack):
            while left and not interruption.requested.is_set():
                size = capacity(len(prompts[left[0]]) + self.config.max_new_tokens)
                rows, left = left[:size], left[size:]
                with out_of_memory.holding(len(rows)):
                    self._complete([tuple(prompts[row]) for row in rows], [completions[row] for row in rows])
        return completions

    def _complete(self, prompts: list[Tokens], completions: list[list[int]]) -> None:
        most, longest = self.config.max_new_tokens, len(prompts[0])
        cache = Cache(len(prompts), _rounded_up(longest + most, SLOT_MULTIPLE), self.dtype, self.eager)
        batch, draw = Batch(self.model, prompts, cache), Draws(self.model, self.config)
        pace, logits = PACES[batch.device.type], batch.read_prompts()
        steps: Iterator[torch.Tensor] = iter(())
        unread, shape = [], None
        for drawn in count(1):
            activity.pulse()
            unread.append(draw(batch.tokens[: batch.size], logits))
            batch.append(unread[-1])
            if len(unread) == pace.tokens or drawn == most:
                going = self._extend(completions, torch.stack(unread, dim=1).tolist())
                if not going or drawn == most or interruption.requested.is_set():
                    return
                unread.clear()
                if batch.size - len(going) >= max(pace.finished, pace.share * batch.size):
                    completions = [completions[row] for row in batch.keep(going, longest + drawn)]
            slots = min(cache.slots, _rounded_up(longest + drawn, pace.slots))
            if shape != (shape := (batch.size, slots)):
                steps = self._repeated(partial(batch.read_latest, slots), batch.device)
            logits = next(steps)

    def _extend(self, completions: list[list[int]], drawn: list[list[int]]) -> list[int]:
        """Returns the rows that go on."""
        for completion, tokens in zip(completions, drawn, strict=True):
            for token in tokens:
                if not completion or completion[-1] not in self.stops:
                    completion.append(token)
        return [row for row, completion in enumerate(completions) if completion[-1] not in self.stops]

    def _repeated(self, step: Callable[[], torch.Tensor], device: torch.device) -> Iterator[torch.Tensor]:
        if device.type != "cuda":
            return (step() for _ in count())
        self.replays = self.replays or Replays()
        return self.replays(step)
