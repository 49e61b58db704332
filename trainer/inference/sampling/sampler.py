"""Samples a completion for each prompt, in as few batches as the cache allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from peft import PeftModel

from trainer import activity
from trainer.distributed import interruption, out_of_memory
from trainer.inference.sampling.cache import DecodingBatch, KeyValueCache, Tokens, attending_to_cache
from trainer.inference.sampling.replay import CudaGraphRunner
from trainer.inference.sampling.weights import cast_once
from trainer.internals.transformers import complete_generation_config, generation_defaults, logits_processors


@dataclass(frozen=True)
class DecodingIntervals:
    """How often the sampler reads its tokens, and changes the shape of its batch."""

    tokens: int
    """Are drawn for each row between two looks at them, each of which waits for the device."""
    slots: int
    """Of the cache are attended to in multiples of this."""
    finished: int
    """Rows are dropped once so many have finished..."""
    share: float
    """...and they are this share of the batch."""


# On a GPU each new shape takes a new graph, and a few more rows cost next to nothing.
INTERVALS = {"cpu": DecodingIntervals(1, 1, 1, 0), "cuda": DecodingIntervals(16, 256, 16, 0.5)}
SLOT_MULTIPLE = 16  # or PyTorch's attention pads a copy of the mask in each layer


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _longest_first(prompts: list[list[int]]) -> list[int]:
    """Orders the rows, with equal prompts as neighbours."""
    return sorted(range(len(prompts)), key=lambda row: (-len(prompts[row]), prompts[row]))


def _first_logits(batch: DecodingBatch, stoppable: bool) -> torch.Tensor | None:
    """Returns None at a signal, since a CPU can take minutes over a batch's prompts."""
    parts = []
    for part in batch.read_prompts():
        if stoppable and interruption.requested.is_set():
            return None
        parts.append(part)
    return torch.cat(parts)


class Sampler:
    """A faster `generate` for the fast path's families, in which only attention looks back."""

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
        self.replays: CudaGraphRunner | None = None

    def why_not(self, longest_prompt: int) -> str | None:
        """Returns why only `generate` gives the right completions, or None."""
        if names := uncovered(self.config, self.stops):
            return f"ours has no {', '.join(names)}"
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        usual = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        longest = longest_prompt + self.config.max_new_tokens
        if rope.get("rope_type") in ("dynamic", "longrope") and longest > usual:
            return f"this model's rotary embeddings change after {usual:,} tokens"
        return None

    def sample(self, prompts: list[list[int]], capacity: Callable[[int], int]) -> list[list[int]]:
        """`capacity` says how many rows of a length fit. A signal to stop leaves completions unfinished."""
        completions: list[list[int]] = [[] for _ in prompts]
        left = _longest_first(prompts)
        with self.ready():
            while left and not interruption.requested.is_set():
                size = capacity(len(prompts[left[0]]) + self.config.max_new_tokens)
                rows, left = left[:size], left[size:]
                with out_of_memory.holding(len(rows)):
                    found = self.complete([prompts[row] for row in rows], self.config.max_new_tokens)
                for row, completion in zip(rows, found, strict=True):
                    completions[row] = completion
        return completions

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Prepares the model for any number of calls of `complete`."""
        with torch.no_grad(), attending_to_cache(self.model), cast_once(self.model, self.dtype, self.prepack):
            yield

    def complete(self, prompts: list[list[int]], most: int, stoppable: bool = True) -> list[list[int]]:
        """Gives each prompt of one batch at most so many tokens. If `stoppable`, a signal ends them early."""
        completions: list[list[int]] = [[] for _ in prompts]
        rows = _longest_first(prompts)
        self._fill([tuple(prompts[row]) for row in rows], [completions[row] for row in rows], most, stoppable)
        return completions

    def _fill(self, prompts: list[Tokens], completions: list[list[int]], most: int, stoppable: bool) -> None:
        longest = len(prompts[0])
        cache = KeyValueCache(
            len(prompts), _rounded_up(longest + most, SLOT_MULTIPLE), self.dtype, self.eager
        )
        batch, draw = DecodingBatch(self.model, prompts, cache), NextTokenChooser(self.model, self.config)
        if (logits := _first_logits(batch, stoppable)) is None:
            return
        every = INTERVALS[batch.device.type]
        steps: Iterator[torch.Tensor] = iter(())
        unread, shape = [], None
        for drawn in count(1):
            activity.pulse()
            unread.append(draw(batch.tokens[: batch.size], logits))
            batch.append(unread[-1])
            if len(unread) == every.tokens or drawn == most:
                going = self._extend(completions, torch.stack(unread, dim=1).tolist())
                if not going or drawn == most or (stoppable and interruption.requested.is_set()):
                    return
                unread.clear()
                if batch.size - len(going) >= max(every.finished, every.share * batch.size):
                    completions = [completions[row] for row in batch.keep(going, longest + drawn)]
            slots = min(cache.slots, _rounded_up(longest + drawn, every.slots))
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
        self.replays = self.replays or CudaGraphRunner()
        return self.replays(step)


# What depends on a row's logits and the set of its tokens alone, and what changes no token.
COVERED = {
    "do_sample", "epsilon_cutoff", "eta_cutoff", "max_new_tokens", "min_p", "remove_invalid_values",
    "renormalize_logits", "repetition_penalty", "suppress_tokens", "temperature", "top_h", "top_k", "top_p",
    "typical_p",
    "bos_token_id", "disable_compile", "max_length", "pad_token_id", "transformers_version", "use_cache",
}  # fmt: skip


def uncovered(config: Any, stops: list[int]) -> list[str]:
    """Returns the settings of a complete generation config that `NextTokenChooser` would leave out."""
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


class NextTokenChooser:
    """The choice of each row's next token from its logits, after transformers' own processors."""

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
