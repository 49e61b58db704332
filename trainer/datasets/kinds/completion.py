"""Defines the rows of supervised fine-tuning."""

from collections.abc import Set
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

from trainer.datasets.columns import ANSWER
from trainer.datasets.kinds import RowKind, Sequences
from trainer.datasets.rows import IGNORED, Row
from trainer.datasets.schemas import Example

if TYPE_CHECKING:
    from trainer.tokenize.encoding import Encoder


class CompletionRows(RowKind):
    """Rows of one conversation or plain text each, whose labels are the tokens to learn."""

    needs = "messages, text, or a prompt and its answer (such as prompt and completion)"
    columns = "input_ids", "labels"
    further_parts = "text", "images"
    label_uses = "label", "completion"
    trains_each_turn = True

    def misfit(self, present: Set[str], found: str, has_template: bool) -> str | None:
        if {"chosen", "rejected"} <= present:
            return f"is a preference pair ({found}); set task: dpo, or data.columns: {{completion: chosen}}"
        return (
            f"has no answer to data.prompt ({found}); name its column in {ANSWER}" if has_template else None
        )

    def encode(self, encoder: "Encoder", example: Example, record: Row) -> tuple[Row, bool]:
        return encoder.with_labels(example)

    def sequences(self, row: Row, tokenizer: Any = None, options: Row | None = None) -> Sequences:
        runs = groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != IGNORED)
        return {"": [([token for token, _ in run], trained) for trained, run in runs]}

    def lengths(self, row: Row) -> list[int]:
        return [len(row["input_ids"])]

    def prompt_and_answer(self, row: Row) -> tuple[list[int], list[int]]:
        """The answer is a conversation's first trained turn, or the second half of a plain text."""
        labels = row["labels"]
        start = next(index for index, label in enumerate(labels) if label != IGNORED) or len(labels) // 2
        return row["input_ids"][:start], list(takewhile(lambda label: label != IGNORED, labels[start:]))
