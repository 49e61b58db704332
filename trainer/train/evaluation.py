"""Has the model answer the held-out rows before, during and after training, and stops a run that stalls."""

import hashlib
from typing import Any

from transformers import TrainerCallback, TrainerControl

from trainer.distributed import ranks
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.comparison import Comparison
from trainer.inference.scoring.generation import generate_answers
from trainer.inference.scoring.scores import Scored, Scorer
from trainer.runs.ranking import evaluations_since_best, metric_of
from trainer.sizing.memory import SAMPLED_PER_TRAINED
from trainer.spec.evaluation import score_name
from trainer.tasks.base import Task
from trainer.tokenize import TokenizedDataset
from trainer.train.progress import History


class Evaluation(TrainerCallback):
    """Goes before the callback that loads a checkpoint, so that it begins with the untrained model."""

    def __init__(self, task: Task, scorer: Scorer, history: History, data: TokenizedDataset) -> None:
        self.task, self.scorer, self.history, self.data = task, scorer, history, data
        self.room = TokenBudget.of(task.recipe, scorer.questions)
        if task.recipe.eval.deciding_score:
            task.further_metrics = self._deciding_score
        # If the first and last evaluations give the result's figures, they tally the rows as they go.
        chooses = data.reporting or task.recipe.eval.best or task.recipe.eval.patience
        task.tallied_steps = () if chooses else (0, task.order.steps)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        # Scores aren't part of a run's id, so a checkpoint may hold the answers to other questions.
        prompts, history = [question.prompt_ids for question in self.scorer.questions], self.history
        asked = hashlib.sha256(repr((prompts, self.room)).encode()).hexdigest()[:16]
        if history.questions != asked:
            history.answers_before, history.questions = self._answer(self.scorer, "before training"), asked
        self.before = ranks.on_first(lambda: self.scorer.score(history.answers_before))
        self.before.require_complete()
        if not history.tally_before and (self.task.steps_done or not self.task.tallied_steps):
            history.reported_before, history.tally_before = self._measure(), self.task.parts
        self.task.parts = []
        self._stop_if_stalled()

    def on_evaluate(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if not state.global_step and self.task.tallied_steps:
            self.history.tally_before, self.task.parts = self.task.parts, []
        self._stop_if_stalled()
        control.should_training_stop |= self.task.stopped_early

    def measure_reported(self) -> dict[str, float]:
        """Returns the metrics of the rows that are kept from choosing. Every rank must call this.

        The task's `parts` are then the reported rows' tally, whether or not any choose.
        """
        return {} if self.task.parts else self._measure()

    def _measure(self) -> dict[str, float]:
        rows = self.data.reporting or self.data.eval
        metrics = self.task.measure(rows) if rows else {}
        return metrics if self.data.reporting else {}

    def compare(self) -> Comparison:
        """Scores the model as it is now. Every rank must call this."""
        after = self._score(self.scorer, "after training")
        for message in after.errors.values():
            ranks.say(f"warning: {message}; the model is saved, so correct it and use `tunestack score`")
        return Comparison(self.scorer, self.before, after)

    def _answer(self, scorer: Scorer, when: str) -> list[list[int]]:
        task, questions, held_out = self.task, scorer.questions, self.data.held_out.rows
        if not questions:
            return []
        if scorer.names:
            asked = len({question.row for question in questions})
            of = f" of {held_out:,}" if held_out > asked else ""
            ranks.say(f"answering {asked:,}{of} held-out rows {when}")
        tokens = SAMPLED_PER_TRAINED * task.plan.layout.micro_batch_size * task.plan.longest
        # A few samples take less time than a checkpoint, so a signal doesn't cut them short.
        before_batch = task.stop_if_asked if scorer.names else lambda: None
        with task.generating() as model:
            return generate_answers(
                model, scorer.parser, questions, self.room, tokens, before_batch, self.data.image_encoder
            )

    def _score(self, scorer: Scorer, when: str, names: list[str] | None = None) -> Scored:
        answers = self._answer(scorer, when)
        return ranks.on_first(lambda: scorer.score(answers, names))

    def _deciding_score(self) -> dict[str, float]:
        name, step = score_name(self.task.recipe.eval.deciding_score or ""), self.task.state.global_step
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

    def _stop_if_stalled(self) -> None:
        task, criterion = self.task, self.task.recipe.stopping_criterion
        patience, steps = task.recipe.eval.patience, self.history.steps
        if (
            patience
            and len(steps) < task.order.steps
            and evaluations_since_best(steps, criterion) >= patience
        ):
            task.stopped_early = True
            ranks.say(f"stopping early after step {len(steps)}: no better {criterion} within eval.patience")
