"""Has the model answer the held-out rows before, during and after training, and stops a run that stalls."""

import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from trainer.distributed import ranks
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.generation import generate_answers
from trainer.inference.scoring.scores import Comparison, ScoredAnswers, Scorer
from trainer.model.plan import ExecutionPlan
from trainer.runs.ranking import evaluations_since_best, metric_of
from trainer.spec.evaluation import score_name
from trainer.tasks.base import Row
from trainer.tasks.state import RowSum, TrainingState
from trainer.tokenize import TokenizedDataset
from trainer.train.benchmarking import Benchmarker
from trainer.train.prompting import FewShotBaseline, PromptedAnswers


class EvaluatedModel(Protocol):
    """The model in training, as far as an evaluation uses it. `Task` implements this."""

    judged_by: str
    plan: ExecutionPlan

    def units(self, row: Row) -> int: ...
    def held_out_loss(self, rows: Any, tallied: bool) -> tuple[float, list[RowSum]]: ...
    def measure(self, rows: Any) -> tuple[dict[str, float], list[RowSum]]: ...
    def generating(self) -> AbstractContextManager[Any]: ...


@dataclass(frozen=True)
class FinalEvaluation:
    """What was measured of the model that a run ends with."""

    model: EvaluatedModel
    reported: dict[str, float]
    """Its metrics on the rows that are kept from choosing, if any rows choose."""
    tally: list[RowSum]
    """Its held-out measure on the reported rows, row by row."""
    comparison: Comparison
    prompted: PromptedAnswers | None
    benchmarks: dict[str, Any]
    """Their keys of result.json."""


class Evaluator:
    """The callback that measures the model on the held-out rows. Every rank must call its methods."""

    def __init__(
        self,
        state: TrainingState,
        model: EvaluatedModel,
        scorer: Scorer,
        data: TokenizedDataset,
        benchmarker: Benchmarker,
    ) -> None:
        self.state, self.model, self.scorer, self.data = state, model, scorer, data
        self.benchmarker = benchmarker
        self.budget = TokenBudget.of(state.recipe, scorer.questions)
        # If the first and last evaluations give the result's figures, they tally the rows as they go.
        chooses = data.reporting or state.recipe.eval.best or state.recipe.eval.patience
        self.tallied_steps = () if chooses else (0, state.order.steps)
        self.tally_after: list[RowSum] = []

    def measure_untrained(self, description: Mapping[str, Any]) -> None:
        """Fills in what earlier starts haven't measured of the model that run.json's `description` names."""
        # Scores aren't part of a run's id, so a checkpoint may hold the answers to other questions.
        asked, history = self._fingerprint(self.scorer), self.state.history
        if history.questions != asked:
            history.answers_before, history.questions = self._answer(self.scorer, "before training"), asked
        self.before = ranks.on_first(lambda: self.scorer.score(history.answers_before))
        self.before.require_complete()
        self.prompted = self._measure_prompted()
        if not history.tally_before and (self.state.step or not self.tallied_steps):
            history.reported_before, history.tally_before = self._measure_reported()
        self.benchmarker.measure_untrained(self.model.generating, description)
        self.stop_if_stalled()

    def is_due(self) -> bool:
        step, order = self.state.step, self.state.order
        every = self.state.recipe.eval.every_steps or order.steps_per_epoch
        return bool(self.data.eval) and (step % every == 0 or step == order.steps)

    def evaluate(self, rows: Any) -> dict[str, float]:
        """Returns the metrics that choose a step."""
        tallied = self.state.step in self.tallied_steps
        loss, tally = self.model.held_out_loss(rows, tallied)
        if tallied and self.state.step:
            self.tally_after = tally
        elif tallied:
            self.state.history.tally_before = tally
        return {"eval_loss": loss, **self._deciding_score()}

    def measure_trained(self) -> FinalEvaluation:
        reported, tally = ({}, self.tally_after) if self.tally_after else self._measure_reported()
        after = self._score(self.scorer, "after training")
        for message in after.errors.values():
            ranks.say(f"warning: {message}; the model is saved, so correct it and use `tunestack score`")
        comparison = Comparison(self.scorer, self.before, after)
        benchmarks = self.benchmarker.measure_trained(self.model.generating)
        return FinalEvaluation(self.model, reported, tally, comparison, self.prompted, benchmarks)

    def _fingerprint(self, scorer: Scorer) -> str:
        prompts = [question.prompt_ids for question in scorer.questions]
        return hashlib.sha256(repr((prompts, self.budget)).encode()).hexdigest()[:16]

    def _measure_prompted(self) -> PromptedAnswers | None:
        if not (baseline := FewShotBaseline.of(self.scorer, self.data)):
            return None
        history = self.state.history
        if history.prompted_questions != (asked := self._fingerprint(baseline.scorer)):
            history.answers_prompted = self._answer(baseline.scorer, baseline.in_words)
            history.prompted_questions = asked
        return ranks.on_first(lambda: baseline.score(history.answers_prompted))

    def _measure_reported(self) -> tuple[dict[str, float], list[RowSum]]:
        if self.data.reporting:
            return self.model.measure(self.data.reporting)
        return {}, self.model.measure(self.data.eval)[1] if self.data.eval else []

    def _answer(self, scorer: Scorer, when: str) -> list[list[int]]:
        questions, held_out = scorer.questions, self.data.held_out.rows
        if not questions:
            return []
        if scorer.names:
            asked = len({question.row for question in questions})
            of = f" of {held_out:,}" if held_out > asked else ""
            ranks.say(f"answering {asked:,}{of} held-out rows {when}")
        plan = AnsweringPlan.in_training(self.model.plan)
        with self.model.generating() as model:
            answerer = Answerer(model, scorer.parser.tokenizer, plan, self.data.image_encoder)
            # A few samples take less time than a checkpoint, so a signal doesn't cut them short.
            return generate_answers(answerer, scorer.parser, questions, self.budget, bool(scorer.names))

    def _score(self, scorer: Scorer, when: str, names: list[str] | None = None) -> ScoredAnswers:
        answers = self._answer(scorer, when)
        return ranks.on_first(lambda: scorer.score(answers, names))

    def _deciding_score(self) -> dict[str, float]:
        if not (score := self.state.recipe.eval.deciding_score):
            return {}
        name, step = score_name(score), self.state.step
        rows = [row for row, question in enumerate(self.scorer.questions) if question.decides]
        if step:
            scored = self._score(self.scorer.of_rows(rows), f"at step {step}", [name])
            mean = scored.mean(name, range(len(rows)))
        else:
            scored, mean = self.before, self.before.mean(name, rows)
        if mean is None:
            cause = scored.errors.get(name, f"{name} has no value")
            ranks.say(f"warning: {cause}, so step {step} can't be the best")
            return {}
        return {metric_of(name): mean}

    def stop_if_stalled(self) -> None:
        state, criterion = self.state, self.state.recipe.stopping_criterion
        patience, steps = state.recipe.eval.patience, state.history.steps
        if not patience or len(steps) >= state.order.steps:
            return
        if evaluations_since_best(steps, criterion) >= patience:
            state.stopped_early = True
            ranks.say(f"stopping early after step {len(steps)}: no better {criterion} within eval.patience")
