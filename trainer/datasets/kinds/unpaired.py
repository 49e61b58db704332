"""Defines the rows of KTO."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainer.datasets.instructions import FLAGS
from trainer.datasets.kinds import RowKind, Sequences
from trainer.datasets.rows import BrokenRow, Row, counted
from trainer.datasets.schemas import Example
from trainer.datasets.turns import as_text

if TYPE_CHECKING:
    from trainer.tokenize.encoding import Encoder

LABELS = FLAGS | {"good": True, "bad": False}


class UnpairedRows(RowKind):
    """Rows of a prompt with one answer, which is labelled good or bad."""

    needs = "a prompt, its answer and a label (true for a good answer), or chosen and rejected"
    columns = "prompt_ids", "completion_ids", "label"
    further_parts = ("label",)

    def is_pair(self, has_label: bool) -> bool:
        return not has_label

    def examples(self, example: Example, record: Row, parts: dict[str, str]) -> list[Example]:
        """Makes a good and a bad example of a pair. Of a conversation, the label is for the last answer."""
        if "label" not in parts:
            bad = replace(example, answer=example.rejected, rejected=[], good=False)
            return [replace(example, rejected=[]), bad]
        written = as_text(record[parts["label"]], f"'{parts['label']}'")
        if (good := LABELS.get(written.strip().lower())) is None:
            fix = "write true for a good answer, and false for a bad one"
            raise BrokenRow(f"'{parts['label']}' is {written[:40]!r}; {fix}")
        if not example.prompt:
            example.prompt, example.answer = example.answer[:-1], example.answer[-1:]
        return [replace(example, good=good)]

    def encode(self, encoder: "Encoder", example: Example, record: Row) -> tuple[Row, bool]:
        row, cut = encoder.whole_answers(example, completion_ids=example.answer)
        return row | {"label": example.good}, cut

    def schema(self, arrow: Any) -> dict[str, Any]:
        return super().schema(arrow) | {"label": arrow.bool_()}

    def sequences(self, row: Row, tokenizer: Any = None, options: Row | None = None) -> Sequences:
        return {
            "good" if row["label"] else "bad": [(row["prompt_ids"], False), (row["completion_ids"], True)]
        }

    def tally(self, kept: int, bad: int) -> str:
        return f"{counted(kept - bad, 'answer')} marked good, {bad:,} bad"
