"""Defines a kind of row. A new one is a file in this folder, which its task's row of `TASKS` names.

`check` and `render` load these too, so they leave tokenizers and templates to the encoder that they get.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer.datasets.messages import Message
from trainer.datasets.row_shape import RowShape
from trainer.datasets.rows import Row

if TYPE_CHECKING:
    from trainer.datasets.schemas import Example
    from trainer.tokenize.encoding import Encoder

Sequences = dict[str, list[tuple[list[int], bool]]]
"""A row's token sequences, by the names that they are shown with. Each is runs of tokens, trained or not."""


class AskedTurn(NamedTuple):
    """A turn of the assistant, with the prompt that asks for it."""

    prompt_ids: list[int]
    prompt: str | list[Message]
    answer: Message | None
    options: Row
    trained: tuple[str, str] | None = None
    """The text before the turn and the turn's own, as the template writes them for training."""


class RowKind(RowShape, ABC):
    """The form of a task's training rows: which columns they come from, and which tokens they become."""

    columns: tuple[str, ...]
    """Of an encoded row. Each holds tokens, unless `schema` says otherwise."""
    label_uses: tuple[str, ...] = ("label",)
    """The keys of `data.columns` to propose for an unused column that looks like a label."""
    sequences_per_row = 1

    def answers(self, example: Example) -> list[list[Message]]:
        """Returns the turns that follow the prompt in each sequence."""
        return [example.answer]

    @abstractmethod
    def encode(self, encoder: Encoder, example: Example, record: Row) -> tuple[Row, bool]:
        """Returns the row, and whether it was cut."""

    def require_trainable(self, row: Row, cut: bool) -> None:
        """Raises DroppedRow for an encoded row that can't teach anything."""

    def schema(self, arrow: Any) -> dict[str, Any]:
        """Returns each column's type. `arrow` is pyarrow, which is slow to import."""
        return dict.fromkeys(self.columns, arrow.list_(arrow.int32()))

    def packed_columns(self, row: Row) -> list[str]:
        """Returns the names that the row holds as JSON, and that become columns when it is read."""
        return []

    @abstractmethod
    def sequences(self, row: Row, tokenizer: Any = None, options: Row | None = None) -> Sequences:
        """A row that is stored as text needs the tokenizer, and the run's `options` for its template."""

    def lengths(self, row: Row) -> list[int]:
        """Returns the length of each sequence that is stored as tokens."""
        return [sum(len(ids) for ids, _ in runs) for runs in self.sequences(row).values()]

    def asked_turns(self, encoder: Encoder, example: Example) -> list[AskedTurn]:
        """Returns the turns of a held-out example that the model is asked for."""
        return encoder.asked_turns(example)

    def prompt_and_answer(self, row: Row) -> tuple[list[int], list[int]]:
        """Divides the tokens of a held-out row that has no such turn."""
        (prompt, _), (answer, _), *_ = next(iter(self.sequences(row).values()))
        return prompt, answer

    def tally(self, kept: int, bad: int) -> str | None:
        """Returns what a data set's summary says of its rows, of which so many are marked bad."""
        return None
