"""Has the model answer the held-out rows before, during and after training, and stops a run that stalls."""

import hashlib
from typing import Any

from transformers import TrainerCallback, TrainerControl

from trainer.data.eyes import Eyes
from trainer.distributed import ranks
from trainer.ranking import metric_of
from trainer.recipe.evaluation import score_name
from trainer.reporting.best import evaluations_since_best
from trainer.reporting.progress import History
from trainer.scoring.comparison import Comparison
from trainer.scoring.generation import answer_tokens, generate_answers
from trainer.scoring.scores import Scored, Scorer
from trainer.sizing.memory import SAMPLED_PER_TRAINED
from trainer.tasks.base import Task


class Evaluation(TrainerCallback):
    """Goes before the callback that loads a checkpoint, so that it begins with the untrained model."""

    def __init__(self, task: Task, scorer: Scorer, history: History, eyes: Eyes | None = None) -> None:
        self.task, self.scorer, self.history = task, scorer, history
        self.prompts = [question.prompt_ids for question in scorer.questions]
        self.eyes, self.images = eyes, [question.images for question in scorer.questions]
        self.new_tokens = answer_tokens(task.recipe, scorer.questions)
        if task.recipe.eval.deciding_score:
            task.further_metrics = self._deciding_score

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        # Scores aren't part of a run's id, so a checkpoint may hold the answers to other questions.
        asked = hashlib.sha256(repr((self.prompts, self.new_tokens)).encode()).hexdigest()[:16]
        if self.history.questions != asked:
            self.history.answers_before, self.history.questions = self._answer("before training"), asked
        self.before = self._score(self.history.answers_before)
        self.before.require_complete()
        self._stop_if_stalled()

    def on_evaluate(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        self._stop_if_stalled()
        control.should_training_stop |= self.task.stopped_early

    def compare(self) -> Comparison:
        """Scores the model as it is now. Every rank must call this."""
        after = self._score(self._answer("after training"))
        for message in after.errors.values():
            ranks.say(f"warning: {message}; the model is saved, so correct it and use `tunestack score`")
        return Comparison(self.scorer, self.before, after)

    def _answer(self, when: str) -> list[str]:
        task = self.task
        if not self.prompts:
            return []
        if self.scorer.names:
            of = f" of {len(task.eval_dataset):,}" if len(task.eval_dataset) > len(self.prompts) else ""
            ranks.say(f"answering {'the first ' if of else ''}{len(self.prompts):,}{of} held-out rows {when}")
        longest = (task.setup.footprint and task.setup.footprint.longest) or 1024
        tokens = SAMPLED_PER_TRAINED * task.setup.layout.micro_batch_size * longest
        # A few samples take less time than a checkpoint, so a signal doesn't cut them short.
        before_batch = task.stop_if_asked if self.scorer.names else lambda: None
        with task.generating() as model:
            return generate_answers(
                model,
                task.processing_class,
                self.prompts,
                self.new_tokens,
                tokens,
                before_batch,
                self.eyes,
                self.images,
            )

    def _score(self, answers: list[str], names: list[str] | None = None) -> Scored:
        return ranks.on_first(lambda: self.scorer.score(answers, names))

    def _deciding_score(self) -> dict[str, float]:
        name, step = score_name(self.task.recipe.eval.deciding_score or ""), self.task.state.global_step
        scored = self._score(self._answer(f"at step {step}"), [name]) if step else self.before
        if (mean := scored.mean(name)) is None:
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
