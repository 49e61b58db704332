"""Chooses each prompt's answer among its samples, and decides whether it is fit to train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer.chat.parser import Answer
from trainer.errors import BadInput, Problem
from trainer.inference.scoring.built_in import SCORES, ScoreError
from trainer.inference.scoring.scores import Scorer
from trainer.runs import answers
from trainer.spec.generation import Generate
from trainer.tokenize.prompts import PromptBatch
from trainer.tokenize.questions import Question

KEY = "generate.score"


@dataclass(frozen=True)
class ChosenAnswer:
    """An answer to a prompt, with its score and what becomes of it."""

    answer: Answer
    score: float | None
    outcome: str
    """`answers.KEPT`, or why it is left out of the data set."""


class AnswerSelector:
    """The `generate` block's rule for which of a prompt's answers is taken, and whether it is kept."""

    def __init__(self, settings: Generate, scorer: Scorer) -> None:
        self._settings, self._scorer = settings, scorer

    def samples_of(self, questions: Sequence[Question]) -> list[Question]:
        """Returns each question once for each of its samples."""
        numbered = (replace(question, row=row) for row, question in enumerate(questions))
        return [question for question in numbered for _ in range(self._settings.samples)]

    def unscorable(self, batch: PromptBatch) -> list[Problem]:
        """Returns a problem for each row whose reference doesn't suit a built-in score."""
        problems = []
        for row, question in zip(batch.rows, batch.questions, strict=True):
            try:
                if self._settings.needs_reference:
                    self._try_reference(question.reference)
            except ScoreError as error:
                message = f"its answer {error}; correct the row, or choose another {KEY}"
                problems.append(Problem(message, file=row.file.name, line=row.line or None))
        return problems

    def _try_reference(self, text: str | None) -> None:
        if not text:
            raise ScoreError("is missing")
        if not (reference := self._scorer.parser.reference(text)).tool_calls:
            SCORES[str(self._settings.score)]("", reference.content)

    def choose(self, samples: list[Question], outputs: list[list[int]]) -> list[ChosenAnswer]:
        """Takes what `samples_of` returned, with the model's tokens for each. Of equals, the first wins."""
        self._scorer.questions = samples
        scored = self._scorer.score(outputs)
        if scored.errors:
            raise BadInput(*(Problem(message, KEY) for message in scored.errors.values()))
        values = scored.values[self._scorer.names[0]] if self._scorer.names else [None] * len(samples)
        rated = [
            ChosenAnswer(answer, value, self._outcome(answer, value))
            for answer, value in zip(scored.answers, values, strict=True)
        ]
        size = self._settings.samples
        return [max(rated[first : first + size], key=_merit) for first in range(0, len(rated), size)]

    def _outcome(self, answer: Answer, score: float | None) -> str:
        if answer.cut_off:
            return answers.CUT_OFF
        if not (answer.content.strip() or answer.tool_calls):
            return answers.EMPTY
        if any(not isinstance(call["function"]["arguments"], dict) for call in answer.tool_calls):
            return answers.UNREADABLE
        if not self._settings.score:
            return answers.KEPT
        if score is None:
            return answers.UNSCORED
        return answers.KEPT if self._settings.passes(score) else answers.LOW_SCORE


def _merit(each: ChosenAnswer) -> tuple[bool, bool, bool, float]:
    return each.outcome == answers.KEPT, not each.answer.cut_off, each.score is not None, each.score or 0
