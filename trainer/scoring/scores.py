"""Applies the built-in scores and the user's functions to a model's answers."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean
from typing import Any

from trainer.chat import reasoning
from trainer.data.questions import Question
from trainer.errors import BadInput, Problem
from trainer.recipe.evaluation import score_name
from trainer.scoring.built_in import SCORES, Unusable
from trainer.tasks.rewards import load_functions

KEY = "eval.scores"
Values = list[float | None]  # A function returns None for a row that it doesn't apply to.


@dataclass
class Scored:
    """The answers of one model, with each score's value for each of them."""

    answers: list[str]
    values: dict[str, Values] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """Why a score has no values."""

    def mean(self, name: str, rows: Sequence[int]) -> float | None:
        scored = self.values.get(name)
        values = [value for row in rows if scored and (value := scored[row]) is not None]
        return fmean(values) if values else None

    def require_complete(self) -> None:
        if self.errors:
            raise BadInput(*(Problem(message, KEY) for message in self.errors.values()))


class Scorer:
    def __init__(self, scores: Sequence[str], questions: list[Question], tokenizer: Any) -> None:
        """Raises BadInput for a function that can't be loaded, or references that a score can't use."""
        self.questions, self.tokenizer = questions, tokenizer
        self.names = [score_name(score) for score in scores]
        own = [score for score in scores if score not in SCORES]
        self._functions = dict(zip(map(score_name, own), load_functions(own, KEY), strict=True))
        built_in = [name for name in self.names if name not in self._functions]
        self.score(["" for _ in questions], built_in).require_complete()

    def of_rows(self, rows: Sequence[int]) -> "Scorer":
        other = copy.copy(self)
        other.questions = [self.questions[row] for row in rows]
        return other

    def score(self, answers: list[str], names: Sequence[str] | None = None) -> Scored:
        """A score that fails is left out, with its error, so that it can't cost a trained model."""
        scored = Scored(answers)
        for name in self.names if names is None else names:
            try:
                apply = self._own if name in self._functions else self._built_in
                scored.values[name] = apply(name, answers)
            except Unusable as error:
                scored.errors[name] = f"{name} {error}"
            except (Exception, SystemExit) as error:
                scored.errors[name] = f"{name} raised {error!r}"
        return scored

    def _built_in(self, name: str, answers: list[str]) -> Values:
        values: Values = []
        for question, answer in zip(self.questions, answers, strict=True):
            try:
                if question.reference is None:
                    raise Unusable("is missing")
                _, said = reasoning.split({"role": "assistant", "content": answer})
                values.append(SCORES[name](said, str(question.reference)))
            except Unusable as error:
                fix = "correct the row, or choose another score"
                row = f"held-out row {question.row + 1}"
                raise Unusable(f"can't be used: the answer of {row} {error}; {fix}") from None
        return values

    def _own(self, name: str, answers: list[str]) -> Values:
        """Calls the function as TRL calls a reward function."""
        questions = self.questions
        columns = dict.fromkeys(column for question in questions for column in question.columns)
        given = {column: [question.columns.get(column) for question in questions] for column in columns}
        given.pop("prompt", None)
        given.setdefault("reference", [question.reference for question in questions])
        values = self._functions[name](
            prompts=[question.prompt for question in questions],
            completions=[
                answer if isinstance(question.prompt, str) else [{"role": "assistant", "content": answer}]
                for question, answer in zip(questions, answers, strict=True)
            ],
            completion_ids=[self.tokenizer.encode(answer, add_special_tokens=False) for answer in answers],
            **given,
        )
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            raise Unusable(f"must return a list of {len(answers)} numbers, one for each completion")
        return [_as_number(value) for value in values]


def _as_number(value: Any) -> float | None:
    value = value.item() if hasattr(value, "item") else value
    if value is None or value != value:
        return None
    if not isinstance(value, Real) or math.isinf(value):
        raise Unusable(f"must return finite numbers or None, not {value!r:.60}")
    return float(value)
