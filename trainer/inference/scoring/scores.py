"""Applies the built-in scores, the judge and the user's functions to a model's answers."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import fmean
from typing import Any

from trainer.chat.parser import Answer, ResponseParser
from trainer.errors import BadInput, Problem
from trainer.inference.scoring.budget import loops
from trainer.inference.scoring.built_in import SCORES, ScoreError, fields_in, same_calls
from trainer.inference.scoring.fields import MOST_FIELDS, field_names
from trainer.inference.scoring.judge.client import JudgeClient, JudgeRefused, JudgeUnavailable
from trainer.inference.scoring.judge.prompts import JudgedRow
from trainer.inference.scoring.user_functions import load_functions
from trainer.spec.evaluation import JSON_FIELDS, PREDICTION_MARKS, score_name
from trainer.spec.judge import JUDGE
from trainer.tokenize.questions import Question

KEY = "eval.scores"
MOST_UNREADABLE = 0.1  # of the judge's verdicts, for a mean: the rest may be the good answers
Values = list[float | None]  # A function returns None for a row that it doesn't apply to.


@dataclass
class ScoredAnswers:
    """The answers of one model, with each score's value for each of them."""

    answers: list[Answer]
    longest: int
    """The most tokens that one of them has."""
    values: dict[str, Values] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """Why a score has no values."""
    reasons: list[str | None] = field(default_factory=list)
    """The judge's for each answer, if it was asked. None where its verdict, and so the value, is lacking."""

    def of_rows(self, rows: Sequence[int]) -> "ScoredAnswers":
        """Returns these rows' answers, values and reasons. `longest` stays that of all the answers."""
        return replace(
            self,
            answers=[self.answers[row] for row in rows],
            values={name: [each[row] for row in rows] for name, each in self.values.items()},
            reasons=[self.reasons[row] for row in rows] if self.reasons else [],
        )

    def unreadable(self, rows: Sequence[int]) -> int:
        return sum(self.reasons[row] is None for row in rows) if self.reasons else 0

    def mean(self, name: str, rows: Sequence[int]) -> float | None:
        if name == JUDGE and self.unreadable(rows) > MOST_UNREADABLE * len(rows):
            return None
        scored = self.values.get(name)
        values = [value for row in rows if scored and (value := scored[row]) is not None]
        return fmean(values) if values else None

    def require_complete(self) -> None:
        if self.errors:
            raise BadInput(*(Problem(message, KEY) for message in self.errors.values()))


class Scorer:
    """A run's scores and held-out questions, which together rate a model's answers."""

    def __init__(
        self,
        scores: Sequence[str],
        questions: list[Question],
        tokenizer: Any,
        judge: JudgeClient | None = None,
    ) -> None:
        """Raises BadInput for a function that can't be loaded, or references that a score can't use."""
        if JUDGE in scores and not judge:
            raise BadInput(Problem("is required by `judge`; add its url, model and rubric", "eval.judge"))
        self.judge = judge if JUDGE in scores else None
        self.outlasts_judge = False
        """Whether the judge's refusal or outage is only that score's error. If not, `score` raises it."""
        self.questions, self.parser = questions, ResponseParser(tokenizer)
        self.names = [score_name(score) for score in scores]
        own = [score for score in scores if score not in (*SCORES, JUDGE)]
        self._functions = dict(zip(map(score_name, own), load_functions(own, KEY), strict=True))
        built_in = [score for score in scores if score in SCORES]
        unanswered = self.score([[] for _ in questions], built_in)
        unanswered.require_complete()
        self.figures = [*self.names, *(name for name in unanswered.values if name not in self.names)]
        """The scores' names, and then those of the fields of `json_fields`."""

    def of_rows(self, rows: Sequence[int]) -> "Scorer":
        other = copy.copy(self)
        other.questions = [self.questions[row] for row in rows]
        return other

    def score(self, completions: Sequence[list[int]], names: Sequence[str] | None = None) -> ScoredAnswers:
        """Takes each answer's tokens, which end in a stop token unless it ran out of room.

        A score that fails is left out, with its error, so that it can't cost a trained model.
        """
        references = [self.parser.reference(str(question.reference or "")) for question in self.questions]
        answers, outputs = [], []
        for question, ids, reference in zip(self.questions, completions, references, strict=True):
            stopped = bool(ids) and ids[-1] in self.parser.stop_ids
            outputs.append(ids[:-1] if stopped else ids)
            answer = self.parser.parse(question.prompt_ids, outputs[-1], stopped, question.tools, reference)
            answers.append(replace(answer, loops=answer.cut_off and loops(ids)))
        scored = ScoredAnswers(answers, max(map(len, completions), default=0))
        for name in self.names if names is None else names:
            if name == JUDGE and self.judge:
                self._ask_judge(self.judge, scored)
                continue
            try:
                if name in self._functions:
                    scored.values[name] = self._own(name, answers, outputs)
                else:
                    scored.values[name] = self._built_in(name, answers, references)
                    if name == JSON_FIELDS:
                        scored.values |= _by_field(answers, references)
            except ScoreError as error:
                scored.errors[name] = f"{name} {error}"
            except (Exception, SystemExit) as error:
                scored.errors[name] = f"{name} raised {error!r}"
        return scored

    def _ask_judge(self, judge: JudgeClient, scored: ScoredAnswers) -> None:
        try:
            verdicts = judge.rate(
                list(map(judged_row, self.questions)), [each.text for each in scored.answers]
            )
        except (JudgeRefused, JudgeUnavailable) as error:
            if not self.outlasts_judge:
                raise
            why = error.problems[0] if isinstance(error, JudgeRefused) else error
            scored.errors[JUDGE] = f"{JUDGE} failed: {why}"
            return
        scored.values[JUDGE] = [verdict.value if verdict else None for verdict in verdicts]
        scored.reasons = [verdict.reason if verdict else None for verdict in verdicts]

    def _built_in(self, name: str, answers: list[Answer], references: list[Answer]) -> Values:
        """Each built-in score judges a turn with calls by those, and gives 0 to a call that isn't wanted."""
        rows = list(zip(self.questions, answers, references, strict=True))
        calling = {question.row for question, _, reference in rows if reference.tool_calls}
        values: Values = []
        for question, answer, reference in rows:
            where = f"can't be used: the answer of held-out row {question.row + 1}"
            if question.misreading:
                fix = "set another data.chat_template, or score it with a function of your own"
                raise ScoreError(f"{where}, as the chat template writes it: {question.misreading}; {fix}")
            try:
                if question.reference is None:
                    raise ScoreError("is missing")
                if reference.tool_calls:
                    values.append(same_calls(answer.tool_calls, reference.tool_calls))
                else:
                    value = SCORES[name](answer.content, reference.content)
                    values.append(0.0 if answer.tool_calls else value)
            except ScoreError as error:
                if question.row not in calling:  # Such a row is scored by its calls alone.
                    raise ScoreError(f"{where} {error}; correct the row, or choose another score") from None
                values.append(None)
        return values

    def _own(self, name: str, answers: list[Answer], outputs: list[list[int]]) -> Values:
        """Calls the function as TRL calls a reward function, with each row's last answer."""
        tokenizer = self.parser.tokenizer
        last = [index for index, question in enumerate(self.questions) if question.is_last]
        questions = [self.questions[index] for index in last]
        texts = [tokenizer.decode(outputs[index], skip_special_tokens=True).strip() for index in last]
        columns = dict.fromkeys(column for question in questions for column in question.columns)
        given = {column: [question.columns.get(column) for question in questions] for column in columns}
        given.pop("prompt", None)
        given.setdefault("reference", [question.reference for question in questions])
        values = self._functions[name](
            prompts=[question.prompt for question in questions],
            completions=[
                text if isinstance(self.questions[index].prompt, str) else [answers[index].completion(text)]
                for index, text in zip(last, texts, strict=True)
            ],
            completion_ids=[tokenizer.encode(text, add_special_tokens=False) for text in texts],
            **given,
        )
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(last):
            raise ScoreError(f"must return a list of {len(last)} numbers, one for each completion")
        numbers = dict(zip(last, map(_as_number, values), strict=True))
        return [numbers.get(index) for index in range(len(answers))]


def judged_row(question: Question) -> JudgedRow:
    return JudgedRow(question.prompt, question.reference, question.tools)


def _by_field(answers: list[Answer], references: list[Answer]) -> dict[str, Values]:
    """A field's figure counts the rows whose reference has that field."""
    given, wanted = (
        [{} if each.tool_calls else fields_in(each.content) or {} for each in side]
        for side in (answers, references)
    )
    if len(names := field_names(wanted)) > MOST_FIELDS:
        raise ScoreError(f"takes up to {MOST_FIELDS} fields, and the answers have {len(names):,}; use json")
    rows = list(zip(given, wanted, strict=True))
    return {
        name: [float(own.get(name) == right[name]) if name in right else None for own, right in rows]
        for name in names
    }


def _as_number(value: Any) -> float | None:
    value = value.item() if hasattr(value, "item") else value
    if value is None or value != value:
        return None
    if not isinstance(value, Real) or math.isinf(value):
        raise ScoreError(f"must return finite numbers or None, not {value!r:.60}")
    return float(value)


@dataclass(frozen=True)
class Comparison:
    """The scored answers to the held-out questions, before and after training."""

    scorer: Scorer
    before: ScoredAnswers
    after: ScoredAnswers

    def texts(self) -> list[dict[str, str]]:
        rows = zip(self.scorer.questions, self.before.answers, self.after.answers, strict=True)
        return [
            {
                "prompt": asked.prompt_text,
                "reference": str(asked.reference or ""),
                "before": first.text,
                "after": last.text,
            }
            for asked, first, last in rows
        ]

    def predictions(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = list(self.texts())
        for index, (row, question) in enumerate(zip(rows, self.scorer.questions, strict=True)):
            row["row"] = question.row + 1
            row["before_message"] = self.before.answers[index].message()
            row["after_message"] = self.after.answers[index].message()
            row |= {mark: True for mark in PREDICTION_MARKS if getattr(question, mark)}
        for name in self.scorer.figures:
            missing = [None] * len(rows)
            before, after = self.before.values.get(name, missing), self.after.values.get(name, missing)
            for row, first, last in zip(rows, before, after, strict=True):
                row[name] = {"before": first, "after": last}
        for when, side in self._sides.items():
            for row, reason in zip(rows, side.reasons, strict=False):
                row[JUDGE] |= {"unreadable": True} if reason is None else {f"{when}_reason": reason}
        return rows

    @property
    def _sides(self) -> dict[str, ScoredAnswers]:
        return {"before": self.before, "after": self.after}

    def result_keys(self) -> dict[str, Any]:
        """Returns the reported scores. If some rows choose, theirs and those of all rows are beside them."""
        if not self.scorer.names:
            return {}
        counted = {row: each for row, each in enumerate(self.scorer.questions) if not each.trained}
        reported = [row for row, question in counted.items() if not question.chooses]
        keys, errors = self._means(reported), dict(self.after.errors)
        if judge := self.scorer.judge:
            unreadable = {when: side.unreadable(reported) for when, side in self._sides.items()}
            keys |= {"judged_by": judge.spec.identity, "unreadable": unreadable}
            if reported and all(
                any(side.unreadable([row]) for side in self._sides.values()) for row in reported
            ):
                errors[JUDGE] = f"{JUDGE} gave no row two verdicts that can be read"
        if choosing := [row for row, question in counted.items() if question.chooses]:
            keys |= {"choosing": self._means(choosing), "all_rows": self._means(list(counted))}
        keys["max_new_tokens"] = max(self.before.longest, self.after.longest)
        return keys | {"score_errors": errors} if errors else keys

    def _means(self, rows: list[int]) -> dict[str, Any]:
        means = {
            name: {"before": self.before.mean(name, rows), "after": self.after.mean(name, rows)}
            for name in self.scorer.figures
        }
        sides = self._sides
        return {
            "scores": means,
            "scored_rows": len({self.scorer.questions[row].row for row in rows}),
            "scored_answers": len(rows),
            "cut_off": {when: sum(side.answers[row].cut_off for row in rows) for when, side in sides.items()},
        }
