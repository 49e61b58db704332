"""Decides how many tokens an answer may take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from trainer.chat.parser import ResponseParser
from trainer.sizing.lengths import sampled_tokens
from trainer.spec import Recipe
from trainer.spec.generation import MOST_TOKENS
from trainer.tokenize.questions import Question

FEWEST_TOKENS = 64
FIRST_TOKENS = 256  # the room at first, where no reference suggests a length
TEXT_TOKENS = 1024  # The room stops doubling once an answer's text has so many, or all of it MOST_TOKENS.
REPEATS, LONGEST_LOOP = 4, 256  # A loop is so many copies of up to so many tokens.


@dataclass(frozen=True)
class TokenBudget:
    """The number of tokens that an answer may take at first, and the rule by which it gets more."""

    tokens: int
    grows: bool = False

    @classmethod
    def of(cls, recipe: Recipe, questions: Sequence[Question]) -> Self:
        if recipe.eval.max_new_tokens or not recipe.eval.all_scores:
            return cls(recipe.eval.max_new_tokens or FEWEST_TOKENS)
        longest = max((question.answer_tokens for question in questions), default=0)
        tokens = sampled_tokens(recipe) if recipe.task_spec.samples else max(FEWEST_TOKENS, 2 * longest)
        # A text that is continued has no end to wait for.
        return cls(tokens, grows=not all(isinstance(question.prompt, str) for question in questions))

    @classmethod
    def without_references(cls, stated: int | None) -> Self:
        """Unless a limit is stated, an answer gets room to finish."""
        return cls(stated) if stated else cls(FIRST_TOKENS, grows=True)

    def more(self, parser: ResponseParser, prompt_ids: Sequence[int], ids: Sequence[int]) -> int:
        """Returns how many further tokens an answer gets that hasn't stopped."""
        if not self.grows or loops(ids):
            return 0
        why = parser.parse(prompt_ids, ids, stopped=False).reasoning
        spent = len(parser.tokenizer.encode(why, add_special_tokens=False, verbose=False))
        return max(0, min(len(ids), MOST_TOKENS - len(ids))) if len(ids) - spent < TEXT_TOKENS else 0


def loops(ids: Sequence[int]) -> bool:
    """Tells whether an answer repeats itself, so that more room wouldn't end it."""
    if len(ids) < FEWEST_TOKENS:
        return False
    for period in range(1, min(LONGEST_LOOP, len(ids) // REPEATS) + 1):
        end = ids[-max(REPEATS * period, FEWEST_TOKENS // 2) :]
        if end[period:] == end[:-period]:
            return True
    return False
