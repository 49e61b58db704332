"""Keeps the keys and values of the rows that are being sampled, and attends to them.

The model sees every pass as one sequence, as on the fast path. Only attention knows the rows. In the cache, a
token's slot is its position.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from transformers import AttentionInterface

from trainer.internals.transformers import attention_of, set_attention
from trainer.sizing.memory import PROMPT_TOKENS

NAME = "sampled"


@dataclass
class KeyValueCache:
    """Each layer's attention keys and values, for the rows that are being sampled."""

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
class PrefillPass:
    """The attention of a forward pass over distinct prompts, which fills each row's cache."""

    cache: KeyValueCache
    token_of_slot: torch.Tensor
    """By prompt. Prompts that begin alike share those tokens. After a prompt's end, any token."""
    slot_of_token: torch.Tensor
    """In the first prompt that has it."""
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
class DecodePass:
    """The attention of a forward pass over each row's latest token. It never waits for the device."""

    cache: KeyValueCache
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
    """Within, the model takes a `PrefillPass` or a `DecodePass` as its argument `sampled`."""
    AttentionInterface.register(NAME, _attend)
    decoder = model.get_decoder()
    own = attention_of(decoder)
    set_attention(decoder, NAME)
    try:
        yield
    finally:
        set_attention(decoder, own)


def _attend(layer: Any, *tensors: torch.Tensor, sampled: PrefillPass | DecodePass, **options: Any) -> Any:
    return sampled.attend(layer, [x[0].to(sampled.cache.dtype) for x in tensors[:3]], options)[None], None


def _mask(positions: torch.Tensor, slots: int, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    distance = positions[:, None] - torch.arange(slots, device=positions.device)
    hidden = (distance < 0) | (distance >= (window or slots))
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _by_hand(cache: KeyValueCache, options: dict[str, Any]) -> bool:
    return bool(cache.eager or options.get("softcap") or options.get("s_aux") is not None)


def _attention(
    cache: KeyValueCache,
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


Tokens = tuple[int, ...]


def _prefix_tree(prompts: list[Tokens], slots: int) -> tuple[list[int], list[int], list[list[int]]]:
    """Returns the token that ends each distinct prefix, its first slot, and each prompt's prefixes."""
    nodes: dict[tuple[int, int], int] = {}  # by the node before, and the token
    places, paths = list[int](), []
    for at, prompt in enumerate(prompts):
        node, path = -1, []
        for slot, token in enumerate(prompt):
            node = nodes.setdefault((node, token), len(nodes))
            if node == len(places):
                places.append(at * slots + slot)
            path.append(node)
        paths.append(path)
    return [token for _, token in nodes], places, paths


class DecodingBatch:
    """The sequences that are sampled together, of which the first `size` are still computed.

    Equal prompts must be neighbours, and the longest first.
    """

    def __init__(self, model: Any, prompts: list[Tokens], cache: KeyValueCache) -> None:
        self.model, self.prompts, self.cache, self.size = model, prompts, cache, len(prompts)
        self.device = model.get_input_embeddings().weight.device
        self.tokens = self._tensor([prompt + prompt[:1] * (cache.slots - len(prompt)) for prompt in prompts])
        self.positions = self._tensor([len(prompt) - 1 for prompt in prompts])
        """Of each row's latest token."""

    def read_prompts(self) -> Iterator[torch.Tensor]:
        """Yields the logits of the rows' first tokens, pass by pass. A shared prefix is computed once."""
        copies, start = Counter(self.prompts), 0
        left = list(copies)
        while left:
            slots = len(left[0])
            count = max(1, PROMPT_TOKENS // slots)
            prompts, left = left[:count], left[count:]
            tokens, places, paths = _prefix_tree(prompts, slots)
            of_row = self._tensor([at for at, prompt in enumerate(prompts) for _ in range(copies[prompt])])
            token_of_slot = self._tensor([path + path[-1:] * (slots - len(path)) for path in paths])
            slot_of_token, rows = self._tensor(places), slice(start, start := start + len(of_row))
            sampled = PrefillPass(self.cache, token_of_slot, slot_of_token, rows, of_row)
            last = self._logits(self._tensor(tokens), slot_of_token % slots, sampled, token_of_slot[:, -1])
            yield last[of_row]

    def read_latest(self, slots: int) -> torch.Tensor:
        """Returns the logits of each row's next token. No row has more than `slots` tokens yet."""
        positions = self.positions[: self.size]
        tokens = self.tokens[: self.size].gather(1, positions[:, None])[:, 0]
        return self._logits(tokens, positions, DecodePass(self.cache, positions, slots), 0)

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
