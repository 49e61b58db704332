"""Scores the starting model with training rows in its prompts, and tests the trained model against that."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from trainer.datasets.rows import counted
from trainer.inference.scoring.scores import Comparison, ScoredAnswers, Scorer
from trainer.runs.changes import reported, score_changes
from trainer.runs.noise import SIGNIFICANCE_LEVEL
from trainer.tokenize import TokenizedDataset
from trainer.tokenize.shots import ShotPrompts


class FewShotBaseline:
    """The reported held-out questions with shots in their prompts, for the starting model to answer."""

    def __init__(self, scorer: Scorer, prompts: ShotPrompts) -> None:
        self.shots, questions = prompts.shots, scorer.questions
        self.rows = [row for row, each in enumerate(questions) if not (each.trained or each.chooses)]
        self.scorer = scorer.of_rows(self.rows)
        self._prompts = prompts.of(self.scorer.questions)
        # Scores see a row's own prompt, as they do for the trained model.
        self.scorer.questions = [
            replace(question, prompt_ids=prompt.ids)
            for question, prompt in zip(self.scorer.questions, self._prompts, strict=True)
        ]

    @classmethod
    def of(cls, scorer: Scorer, data: TokenizedDataset) -> Self | None:
        """Returns None without `eval.shots`, or if all held-out rows were trained on."""
        baseline = cls(scorer, data.shot_prompts) if data.shot_prompts else None
        return baseline if baseline and baseline.rows else None

    @property
    def fewer_shots(self) -> int:
        """The number of rows that have no room for all the shots."""
        pairs = zip(self.scorer.questions, self._prompts, strict=True)
        return len({question.row for question, prompt in pairs if prompt.shots < self.shots})

    @property
    def in_words(self) -> str:
        fewer = f", of which {self.fewer_shots:,} have room only for fewer" if self.fewer_shots else ""
        return f"with {counted(self.shots, 'shot')}{fewer}"

    def score(self, answers: Sequence[list[int]]) -> "PromptedAnswers":
        ended = [self._ended(ids, prompt.stop) for ids, prompt in zip(answers, self._prompts, strict=True)]
        scored = self.scorer.score(ended)
        scored.require_complete()
        return PromptedAnswers(self.shots, self.fewer_shots, self.rows, scored)

    def _ended(self, ids: list[int], stop: str | None) -> list[int]:
        """Without a chat template, the model goes on to make up another row, which isn't its answer."""
        parser = self.scorer.parser
        text = parser.tokenizer.decode(ids, skip_special_tokens=True) if stop else ""
        if not stop or (end := text.find(stop, len(text) - len(text.lstrip()))) < 0:
            return ids
        return [*parser.tokenizer.encode(text[:end], add_special_tokens=False), parser.stop_ids[0]]


@dataclass(frozen=True)
class PromptedAnswers:
    """The starting model's scored answers to the few-shot prompts."""

    shots: int
    fewer_shots: int
    rows: list[int]
    """The positions of their questions among all that the trained model answers."""
    scored: ScoredAnswers

    def against(self, trained: Comparison) -> Comparison:
        """Returns the comparison in which these answers are those of `before`."""
        return Comparison(trained.scorer.of_rows(self.rows), self.scored, trained.after.of_rows(self.rows))

    def result_block(self, lines: Sequence[dict[str, Any]], units: Sequence[int]) -> dict[str, Any]:
        """Returns `prompted` of result.json, from the predictions of `against` and their units."""
        scores = {}
        for change in score_changes(list(self.scored.values), reported(lines, units)):
            scores[change.name] = {
                "prompted": change.before,
                "after": change.after,
                "test": asdict(change.test),
            }
            if change.improved() and not change.improved_given_room(SIGNIFICANCE_LEVEL):
                scores[change.name]["short_of_room"] = change.short_of_room
        return {"shots": self.shots, "fewer_shots": self.fewer_shots, "scores": scores}
