"""Sizes the cache of keys and values, which decides how many completions are sampled at a time."""

from bisect import bisect_right
from dataclasses import dataclass

from trainer.sizing.model_shape import ModelShape

PROMPT_TOKENS = 2048  # our sampler reads prompts so many tokens at a time, or a longer one alone
LOGIT_BYTES = 32  # for each row and word of the vocabulary: top_p sorts them, in fp32


@dataclass(frozen=True)
class SamplingSize:
    """The memory model of generation, which says how many completions can be sampled at a time."""

    shape: ModelShape
    width: int
    """The bytes of one value."""
    room: int = 0
    """The bytes that sampling may take."""
    prepacks: bool = False
    """Whether it works on a copy of the weights, which isn't part of that room."""

    def need(self, rows: int, length: int, own: bool) -> int:
        """Returns the bytes for so many rows of `length` tokens, with our sampler or else with TRL's."""
        shape = self.shape
        cached = next((outputs for name, _, outputs in shape.linears if name == "k_proj"), shape.hidden)
        read_at_once = min(rows * length, max(PROMPT_TOKENS, length)) if own else rows * length
        values = rows * length * 2 * cached * shape.layers + read_at_once * shape.kept // 2
        return values * self.width + rows * shape.vocabulary * LOGIT_BYTES

    def rows(self, length: int, own: bool) -> int:
        """Returns how many rows of `length` tokens fit into the room: at least one."""
        sizes = range(1, self.room // (self.shape.vocabulary * LOGIT_BYTES) + 1)
        return max(1, bisect_right(sizes, self.room, key=lambda rows: self.need(rows, length, own)))
