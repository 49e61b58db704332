"""Decides which rows an example becomes, which side they are on, and what each held-out row is used for."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trainer.datasets import split
from trainer.datasets.rows import ANSWER_TOO_LONG, IGNORED, PROMPT_TOO_LONG, BrokenRow, DroppedRow, Row
from trainer.datasets.schemas import Example
from trainer.runs.ranking import FEWEST_IN_A_HALF
from trainer.sizing import lengths
from trainer.sizing.lengths import UNLIMITED
from trainer.spec import Recipe
from trainer.tokenize.encoding import NO_PLACE_FOR_TOOLS, Encoder
from trainer.tokenize.selection import Hashes, Lineage, Mask

BEYOND_THE_MODEL = "being held out, and longer than the model can take"


@dataclass(frozen=True)
class HeldOutUses:
    """The division of the held-out rows into validation and test rows. One in neither counts nowhere."""

    choosing: Mask
    """These choose a step or a run. None do, unless there are enough others to report on."""
    reporting: Mask
    flattered: bool
    """Whether some of the reporting rows choose too, or have chosen."""


@dataclass(frozen=True)
class RowRules:
    """The rules by which a recipe's examples become its training and held-out rows."""

    recipe: Recipe = field(repr=False)
    positions: int = UNLIMITED
    """The model's."""
    chooses: bool = False
    """Whether held-out rows choose the run's step, or the run among others."""
    earlier: Lineage = field(default_factory=Lineage)
    """That of the model which the run starts from."""

    @property
    def splits_by_hash(self) -> bool:
        return bool(self.recipe.data.eval_fraction)

    @cached_property
    def _limit(self) -> int:
        return lengths.row_limit(self.recipe, self.positions)

    def is_held_out(self, prompt: int, position: int) -> bool:
        """`position` counts the rows read, from 1."""
        return split.is_held_out(prompt, self.recipe.data.eval_fraction or 0)

    def note_trained(self, position: int) -> None:
        """Is told of each example that becomes training rows. `encode` isn't, as it may run in a worker."""

    def rank(self, draw: int, position: int, trained: bool) -> int:
        """The held-out rows that rank lowest are answered. `draw` is a hash of the row."""
        return draw + 2**64 if trained else draw

    def encode(
        self, encoder: Encoder, example: Example, record: Row, held_out: bool
    ) -> tuple[list[Row], bool]:
        """Returns the example's rows, and whether it was cut. A held-out row never is."""
        length = self.recipe.train.max_length
        if split.is_plain_text(example):
            row, _ = encoder.up_to(UNLIMITED).encode(example, record)
            tokens = lengths.text_row_tokens(None if held_out else length, self.positions)
            return _pieces(row, tokens, encoder.bos), False
        if length and not held_out:
            row, cut = encoder.up_to(length).encode(example, record)
        else:
            row, cut = self._whole(encoder, example, record), False
        if NO_PLACE_FOR_TOOLS in example.remarks.notes:
            fix = "remove data.chat_template: none, or list their column in data.ignore_columns"
            raise BrokenRow(f"{NO_PLACE_FOR_TOOLS}; {fix}")
        encoder.task.kind.require_trainable(row, cut)
        return [row], cut

    def for_questions(self, encoder: Encoder, example: Example) -> Encoder:
        """Returns the encoder by which a held-out row is asked, whatever `train.max_length` is."""
        if split.is_plain_text(example):
            return encoder.up_to(lengths.text_row_tokens(None, self.positions))
        return encoder.up_to(self._limit)

    def uses(self, prompts: Hashes, trained: Mask, chose: Mask, scored: Mask) -> HeldOutUses:
        """Divides the held-out rows, by their prompts, their earlier uses, and which are asked."""
        choosing = chose | (prompts % 2 == 1) if self.chooses else chose
        choosing, reporting = choosing & ~trained, ~choosing & ~trained
        deciding = scored if self.recipe.eval.deciding_score else np.True_
        needed = FEWEST_IN_A_HALF if self.chooses else 1
        if (choosing & deciding).sum() >= needed and (reporting & deciding).sum() >= FEWEST_IN_A_HALF:
            return HeldOutUses(choosing, reporting, flattered=False)
        return HeldOutUses(np.zeros_like(trained), ~trained, flattered=self.chooses or bool(choosing.any()))

    def _whole(self, encoder: Encoder, example: Example, record: Row) -> Row:
        try:
            row, cut = encoder.up_to(self._limit).encode(example, record)
            if not cut:
                return row
        except DroppedRow as reason:
            if str(reason) not in (PROMPT_TOO_LONG, ANSWER_TOO_LONG):
                raise
        if self.recipe.train.max_length:
            raise DroppedRow(BEYOND_THE_MODEL)
        raise BrokenRow(lengths.too_long(self.recipe, self.positions))


def _pieces(row: Row, length: int, bos: list[int]) -> list[Row]:
    """Splits a text. No loss reaches a row's first token, so each repeats the last of the row before."""
    ids, labels = row["input_ids"], row["labels"]
    if len(ids) <= length:
        return [row]
    pieces = [row | {"input_ids": ids[:length], "labels": labels[:length]}]
    opening = bos if length > 2 else []
    step = length - len(opening) - 1
    for start in range(length, len(ids), step):
        context, own = [*opening, ids[start - 1]], ids[start : start + step]
        pieces.append(row | {"input_ids": context + own, "labels": [IGNORED] * len(context) + own})
    return pieces
