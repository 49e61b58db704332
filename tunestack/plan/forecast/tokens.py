"""Estimates an example's tokens with the model's tokenizer, but without its chat template."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from trainer.datasets.messages import IMAGE, split_reasoning
from trainer.datasets.schemas import Example
from trainer.sizing.images import image_tokens
from trainer.spec.tasks import TASKS
from trainer.spec.training import USUAL_LENGTH

TURN_TOKENS = 5  # what a chat template puts around a turn
SYSTEM_TOKENS = 20  # and the system turn that many add of their own
# So many characters of a text are tokenized, and the rest is taken to be alike.
FOR_AN_ESTIMATE, FOR_A_REFUSAL = 2**13, 2**20


class TokenCounter:
    """Estimates the tokens of examples. Without a tokenizer that it can read, every count is 0."""

    def __init__(self, file: Path | None, task: str, processor: dict[str, Any]) -> None:
        self._kind, self._processor = TASKS[task].kind, processor
        self._tokenizer: Tokenizer | None = None
        with suppress(Exception):  # the only kind that it raises
            self._tokenizer = Tokenizer.from_file(str(file))
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()

    def sequences(self, example: Example) -> tuple[int, ...]:
        around = self._framing(example)
        return tuple(
            self._tokens(text, FOR_AN_ESTIMATE) + around for text in self._texts(example, reasons=True)
        )

    def at_least(self, example: Example) -> int:
        """Counts only what every template writes of the longest sequence."""
        return max(self._tokens(text, FOR_A_REFUSAL) for text in self._texts(example, reasons=False))

    def _framing(self, example: Example) -> int:
        """Returns the tokens of a sequence that aren't of its text."""
        if not self._tokenizer:
            return 0
        if example.template == "never":
            return 1
        turns = example.prompt + self._kind.answers(example)[0]
        own_system = any(turn["role"] == "system" for turn in turns)
        return TURN_TOKENS * len(turns) + (0 if own_system else SYSTEM_TOKENS) + self.of_images(example)

    def of_images(self, example: Example) -> int:
        return sum(image_tokens(self._processor, *image.size()) or USUAL_LENGTH for image in example.images)

    def _texts(self, example: Example, reasons: bool) -> Iterator[str]:
        for answer in self._kind.answers(example):
            turns = example.prompt + answer
            calls = [turn["tool_calls"] for turn in turns if "tool_calls" in turn] + example.tools
            said = [text for turn in turns for text in split_reasoning(turn)[0 if reasons else 1 :] if text]
            yield "\n".join([*said, *(json.dumps(call, default=str) for call in calls)]).replace(IMAGE, "")

    def _tokens(self, text: str, characters: int) -> int:
        if not (self._tokenizer and text):
            return 0
        start = text[:characters].encode(errors="replace").decode()
        return round(len(self._tokenizer.encode(start, add_special_tokens=False)) * len(text) / len(start))
