"""Keeps the keys and values of the rows that are being sampled, and attends to them.

The model sees every pass as one sequence, as on the fast path. Only attention knows the rows. In the cache, a
token's slot is its position.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from transformers import AttentionInterface

from trainer.internals.transformers import attention_of, set_attention

NAME = "sampled"


@dataclass
class Cache:
    rows: int
    slots: int
    dtype: torch.dtype
    eager: bool
    """Whether to do without PyTorch's attention kernels."""
    layers: dict[Any, list[torch.Tensor]] = field(default_factory=dict)

    def of(self, layer: Any, *new: torch.Tensor) -> list[torch.Tensor]:
        """Returns the layer's keys and values, each by row, head and slot."""
        if layer not in self.layers:  # zeros, since a NaN would get through the mask
            self.layers[layer] = [x.new_zeros(self.rows, len(x), self.slots, x.shape[-1]) for x in new]
        return self.layers[layer]

    def move(self, sources: torch.Tensor, targets: torch.Tensor, slots: int) -> None:
        for layer in self.layers.values():
            for held in layer:
                held[targets, :, :slots] = held[sources, :, :slots]


@dataclass
class PromptPass:
    """Reads distinct prompts, and gives each row the keys and values of its own."""

    cache: Cache
    token_of_slot: torch.Tensor
    """By prompt. After its end, any token."""
    slot_of_token: torch.Tensor
    rows: slice
    prompt_of_row: torch.Tensor

    def attend(self, layer: Any, tensors: list[torch.Tensor], options: dict[str, Any]) -> torch.Tensor:
        held = self.cache.of(layer, *tensors[1:])
        query, *new = (x[:, self.token_of_slot].transpose(0, 1) for x in tensors)
        slots, window, mask = query.shape[2], options.get("sliding_window"), None
        for old, x in zip(held, new, strict=True):
            old[self.rows, :, :slots] = x[self.prompt_of_row]
        if _by_hand(self.cache, options) or (window and window < slots):
            mask = _mask(torch.arange(slots, device=query.device), slots, window, query.dtype)
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in new)
        output = _attention(self.cache, query, key, value, mask, options)
        return output.transpose(1, 2).flatten(0, 1)[self.slot_of_token]


@dataclass
class TokenPass:
    """Reads one more token for each of the first rows. Nothing in it waits for the device."""

    cache: Cache
    positions: torch.Tensor
    slots: int
    """More than any of the positions."""
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    def attend(self, layer: Any, tensors: list[torch.Tensor], options: dict[str, Any]) -> torch.Tensor:
        query, *new = (x.transpose(0, 1) for x in tensors)
        rows, window = len(query), options.get("sliding_window")
        key, value = (held[:rows, :, : self.slots] for held in self.cache.layers[layer])
        for held, x in zip((key, value), new, strict=True):
            held.scatter_(2, self.positions.view(-1, 1, 1, 1).expand_as(x[:, :, None]), x[:, :, None])
        if window not in self.masks:
            self.masks[window] = _mask(self.positions, self.slots, window, query.dtype)[:, None, None]
        # The heads that share keys pass for one head's queries, so the cache is read once, and never copied.
        query = query.unflatten(1, (key.shape[1], -1)).contiguous()
        return _attention(self.cache, query, key, value, self.masks[window], options).flatten(1, 2)


@contextmanager
def attending_to_cache(model: Any) -> Iterator[None]:
    """Within, the model takes a `PromptPass` or a `TokenPass` as its argument `sampled`."""
    AttentionInterface.register(NAME, _attend)
    decoder = model.get_decoder()
    own = attention_of(decoder)
    set_attention(decoder, NAME)
    try:
        yield
    finally:
        set_attention(decoder, own)


def _attend(layer: Any, *tensors: torch.Tensor, sampled: PromptPass | TokenPass, **options: Any) -> Any:
    return sampled.attend(layer, [x[0].to(sampled.cache.dtype) for x in tensors[:3]], options)[None], None


def _mask(positions: torch.Tensor, slots: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    distance = positions[:, None] - torch.arange(slots, device=positions.device)
    hidden = (distance < 0) | (distance >= (window or slots))
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _by_hand(cache: Cache, options: dict[str, Any]) -> bool:
    return bool(cache.eager or options.get("softcap") or options.get("s_aux") is not None)


def _attention(
    cache: Cache,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    options: dict[str, Any],
) -> torch.Tensor:
    """Without a mask, it is causal."""
    scale, dropped = float(options["scaling"]), options.get("dropout") or 0.0
    if mask is None or not _by_hand(cache, options):
        return scaled_dot_product_attention(
            query, key, value, mask, dropped, is_causal=mask is None, scale=scale
        )
    scores = query @ key.mT * scale
    if cap := options.get("softcap"):
        scores = (scores / cap).tanh() * cap
    scores = (scores + mask).float()
    shares = scores.softmax(dim=-1)
    if (sinks := options.get("s_aux")) is not None:  # each head's score for attending to nothing
        shares *= (scores.logsumexp(dim=-1, keepdim=True) - sinks.view(query.shape[1], -1, 1)).sigmoid()
    return dropout(shares.to(value.dtype), dropped) @ value
