"""Reads the rows of predictions.jsonl, leaving out those that are cut off or in another format."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from trainer.runs.changes import unit_of, values_of
from trainer.runs.folder import PREDICTIONS_JSONL, parse_json
from tunestack.runs.record import Record

TEXTS = "prompt", "reference", "before", "after"


@dataclass(frozen=True)
class Prediction:
    prompt: str
    reference: str
    before: str
    after: str
    line: dict[str, Any]
    unit: Hashable
    """Equal for the questions of one held-out row."""

    def values(self, score: str) -> tuple[float | None, float | None]:
        """Returns the row's score before and after training."""
        return values_of(self.line, score)


def predictions(record: Record, choosing: bool | None = False) -> list[Prediction]:
    """Returns the rows of the reported figures, or those that are `choosing`, or with None both."""
    rows = []
    for position, text in enumerate(record.read(PREDICTIONS_JSONL).splitlines()):
        if (line := parse_json(text)) and {"prompt", "before", "after"} <= line.keys():
            if line.get("trained") is True or choosing not in (None, line.get("chooses") is True):
                continue
            prompt, reference, before, after = (str(line.get(key, "")) for key in TEXTS)
            rows.append(Prediction(prompt, reference, before, after, line, unit_of(line, position)))
    return rows
