"""Reads the rows of predictions.jsonl, leaving out those that are cut off or in another format."""

from dataclasses import dataclass
from typing import Any

from trainer.recipe.evaluation import PREDICTION_KEYS
from trainer.run_folder import PREDICTIONS_JSONL, parse_json
from tunestack.watch.record import Record, numbers


@dataclass(frozen=True)
class Prediction:
    prompt: str
    reference: str
    before: str
    after: str
    line: dict[str, Any]

    def values(self, score: str) -> tuple[float | None, float | None]:
        """Returns the row's score before and after training."""
        stated = self.line.get(score)
        found = numbers(stated if isinstance(stated, dict) else None)
        return found.get("before"), found.get("after")


def predictions(record: Record, choosing: bool | None = False) -> list[Prediction]:
    """Returns the rows of the reported figures, or those that are `choosing`, or with None both."""
    rows = []
    for text in record.files.read(PREDICTIONS_JSONL).splitlines() if record.files else ():
        if (line := parse_json(text)) and {"prompt", "before", "after"} <= line.keys():
            if line.get("trained") is True or choosing not in (None, line.get("chooses") is True):
                continue
            prompt, reference, before, after = (str(line.get(key, "")) for key in PREDICTION_KEYS)
            rows.append(Prediction(prompt, reference, before, after, line))
    return rows
