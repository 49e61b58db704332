"""Defines what the readers must know of a kind of row, whether it is trained on or only answered."""

from __future__ import annotations

from collections.abc import Set
from typing import TYPE_CHECKING

from trainer.datasets.rows import Row

if TYPE_CHECKING:
    from trainer.datasets.schemas import Example


class RowShape:
    """The parts that a row takes from a record's columns."""

    needs: str
    """What a record must hold, in words."""
    further_parts: tuple[str, ...] = ()
    """Which of the keys `text`, `images` and `label` of `data.columns` it takes."""
    trains_each_turn = False
    """Whether each of the assistant's turns is a target, in place of one answer that is judged whole."""
    samples = False
    """Whether the model writes the answers, for reward functions that also get the other columns."""

    def is_pair(self, has_label: bool) -> bool:
        """Returns whether a record's answers are `chosen` and `rejected`."""
        return False

    def misfit(self, present: Set[str], found: str, has_template: bool) -> str | None:
        """Returns a better error than `needs` for these columns. `has_template`: `data.prompt` is set."""
        return None

    def examples(self, example: Example, record: Row, parts: dict[str, str]) -> list[Example]:
        """Returns the examples that a record's one becomes. `parts` has the record's key for each part."""
        return [example]
