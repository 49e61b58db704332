"""Defines the rows of GRPO."""

import json
from typing import TYPE_CHECKING, Any

from trainer.datasets.kinds import AskedTurn, RowKind, Sequences
from trainer.datasets.messages import Message
from trainer.datasets.rows import BrokenRow, Row, columns_of
from trainer.datasets.schemas import Example

if TYPE_CHECKING:
    from trainer.tokenize.encoding import Encoder

TEMPLATE_ARGUMENTS = "template_arguments"  # the column of a row that has its own


class PromptRows(RowKind):
    """Rows of a prompt that the model completes, with the columns that reward functions get."""

    needs = "a prompt (prompt, question, instruction or messages)"
    columns = ("json",)
    samples = True

    def answers(self, example: Example) -> list[list[Message]]:
        return [[]]

    def encode(self, encoder: "Encoder", example: Example, record: Row) -> tuple[Row, bool]:
        """TRL tokenizes the prompt itself. The columns differ in type from row to row, so they go as JSON."""
        prompt, reference, options = encoder.prompt_to_sample(example)
        row = {"reference": reference, **columns_of(record), "prompt": prompt}
        if options:
            row[TEMPLATE_ARGUMENTS] = options
        return {"json": json.dumps(row, default=_as_json)}, False

    def schema(self, arrow: Any) -> dict[str, Any]:
        return {"json": arrow.string()}

    def packed_columns(self, row: Row) -> list[str]:
        return list(json.loads(row["json"]))

    def sequences(self, row: Row, tokenizer: Any = None, options: Row | None = None) -> Sequences:
        return {"": [(_prompt_ids(row, tokenizer, options or {}), False)]}

    def lengths(self, row: Row) -> list[int]:
        return []

    def asked_turns(self, encoder: "Encoder", example: Example) -> list[AskedTurn]:
        """The prompt is the one that TRL samples from."""
        row = json.loads(self.encode(encoder, example, {})[0]["json"])
        answer = {"role": "assistant", "content": row["reference"]} if row["reference"] else None
        ids = _prompt_ids(row, encoder.tokenizer, encoder.options)
        return [AskedTurn(ids, row["prompt"], answer, encoder.options | example.options)]


def _prompt_ids(row: Row, tokenizer: Any, options: Row) -> Any:
    """Tokenizes as TRL does."""
    if isinstance(row["prompt"], str):
        return tokenizer.encode(row["prompt"])
    options = options | (row.get(TEMPLATE_ARGUMENTS) or {})
    return tokenizer.apply_chat_template(
        row["prompt"], add_generation_prompt=True, return_dict=False, **options
    )


def _as_json(value: Any) -> str:
    if isinstance(value, BrokenRow):
        raise BrokenRow(f"a column {value}, or list it in data.ignore_columns")
    return str(value)
