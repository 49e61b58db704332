"""Compares the answers before and after training, for `predictions.jsonl` and `result.json`."""

from dataclasses import dataclass
from typing import Any

from trainer.inference.scoring.scores import Scored, Scorer
from trainer.spec.evaluation import PREDICTION_MARKS


@dataclass(frozen=True)
class Comparison:
    """The scored answers to the held-out questions, before and after training."""

    scorer: Scorer
    before: Scored
    after: Scored

    def texts(self) -> list[dict[str, str]]:
        return [
            {
                "prompt": asked.prompt_text,
                "reference": str(asked.reference or ""),
                "before": first.text,
                "after": last.text,
            }
            for asked, first, last in zip(
                self.scorer.questions, self.before.answers, self.after.answers, strict=True
            )
        ]

    def predictions(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = list(self.texts())
        for index, (row, question) in enumerate(zip(rows, self.scorer.questions, strict=True)):
            row["row"] = question.row + 1
            row["before_message"] = self.before.answers[index].message()
            row["after_message"] = self.after.answers[index].message()
            row |= {mark: True for mark in PREDICTION_MARKS if getattr(question, mark)}
        for name in self.scorer.names:
            missing = [None] * len(rows)
            before, after = self.before.values.get(name, missing), self.after.values.get(name, missing)
            for row, first, last in zip(rows, before, after, strict=True):
                row[name] = {"before": first, "after": last}
        return rows

    def result_keys(self) -> dict[str, Any]:
        """Returns the reported scores. If some rows choose, theirs and those of all rows are beside them."""
        if not self.scorer.names:
            return {}
        counted = {row: each for row, each in enumerate(self.scorer.questions) if not each.trained}
        keys = self._means([row for row, question in counted.items() if not question.chooses])
        if choosing := [row for row, question in counted.items() if question.chooses]:
            keys |= {"choosing": self._means(choosing), "all_rows": self._means(list(counted))}
        keys["max_new_tokens"] = max(self.before.longest, self.after.longest)
        return keys | {"score_errors": self.after.errors} if self.after.errors else keys

    def _means(self, rows: list[int]) -> dict[str, Any]:
        means = {
            name: {"before": self.before.mean(name, rows), "after": self.after.mean(name, rows)}
            for name in self.scorer.names
        }
        sides = {"before": self.before, "after": self.after}
        return {
            "scores": means,
            "scored_rows": len({self.scorer.questions[row].row for row in rows}),
            "scored_answers": len(rows),
            "cut_off": {when: sum(side.answers[row].cut_off for row in rows) for when, side in sides.items()},
        }
