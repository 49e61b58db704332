"""Defines the rows of DPO and of reward models."""

from typing import TYPE_CHECKING, Any

from trainer.datasets.kinds import RowKind, Sequences
from trainer.datasets.messages import Message
from trainer.datasets.rows import ANSWER_TOO_LONG, EQUAL_WHEN_CUT, DroppedRow, Row
from trainer.datasets.schemas import Example

if TYPE_CHECKING:
    from trainer.tokenize.encoding import Encoder


class PreferenceRows(RowKind):
    """Rows of a prompt with a chosen and a rejected answer."""

    needs = "chosen and rejected"
    columns = "prompt_ids", "chosen_ids", "rejected_ids"
    label_uses = ()
    sequences_per_row = 2

    def is_pair(self, has_label: bool) -> bool:
        return True

    def answers(self, example: Example) -> list[list[Message]]:
        return [example.answer, example.rejected]

    def encode(self, encoder: "Encoder", example: Example, record: Row) -> tuple[Row, bool]:
        row, cut = encoder.whole_answers(example, chosen_ids=example.answer, rejected_ids=example.rejected)
        if cut and encoder.task.is_reward_model:  # A reward is read off the answer's last token.
            raise DroppedRow(ANSWER_TOO_LONG)
        return row, cut

    def require_trainable(self, row: Row, cut: bool) -> None:
        if row["chosen_ids"] == row["rejected_ids"]:
            raise DroppedRow(EQUAL_WHEN_CUT if cut else "a chosen and a rejected answer that are equal")

    def sequences(self, row: Row, tokenizer: Any = None, options: Row | None = None) -> Sequences:
        prompt = row["prompt_ids"], False
        return {side: [prompt, (row[f"{side}_ids"], True)] for side in ("chosen", "rejected")}
