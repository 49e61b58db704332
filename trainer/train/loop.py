"""Joins TRL's loop to the run's callbacks. The order in which they are called is written here alone."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from trainer.checkpoints.tensors import TrainedTensors
from trainer.distributed import interruption, ranks, sharding, watchdog
from trainer.runs.billed_time import EVALUATING, TRAINING
from trainer.runs.folder import RunFolder
from trainer.tasks.base import Task
from trainer.tasks.state import TrainingState
from trainer.train import tracking
from trainer.train.checkpointer import Checkpointer
from trainer.train.clock import PhaseClock
from trainer.train.evaluation import Evaluator
from trainer.train.progress import ProgressLogger
from trainer.train.resume import ResumePoint, TrainedState


@dataclass(eq=False)
class TrainingLoop(TrainerCallback):
    """The one listener to a task's loop, which keeps the training state current and calls the callbacks."""

    task: Task
    state: TrainingState
    resume: ResumePoint
    folder: RunFolder
    description: dict[str, Any]
    evaluator: Evaluator
    checkpointer: Checkpointer
    progress: ProgressLogger
    events: tracking.EventCopier
    clock: PhaseClock

    def train(self) -> None:
        """Takes the steps that are left. Every rank must call this."""
        task = self.task
        task.evaluator = self.clock.during(EVALUATING)(self.evaluator.evaluate)
        task.args.eval_on_start = self.evaluator.is_due() and "eval_loss" not in self.state.history.latest
        # The trackers get the metrics as `on_log` leaves them, and their files are copied once written.
        for callback in self, *tracking.pop_trackers(task), self.events:
            task.add_callback(callback)
        task.train()
        ranks.stop_if_asked()
        self.checkpointer.wait()
        watchdog.training.clear()

    def flush(self) -> None:
        """Brings the run folder's metrics up to date. Call it on one rank."""
        self.progress.write()
        self.events.copy()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Only now is the model on its devices, and has an optimizer."""
        self._announce()
        with self.clock.during(EVALUATING):
            self.evaluator.measure_untrained(self.description)  # before a checkpoint replaces those weights
        trained = self._trained_state()
        self.resume.restore(trained)
        self.checkpointer.begin(trained)  # which removes the checkpoint's local copy
        ranks.on_first(self.progress.write)  # without the steps that were taken after that checkpoint

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.clock.switch(TRAINING)
        watchdog.training.set()
        interruption.worth_saving.set()
        self.checkpointer.save_if_due()  # only now, with the last step's metrics and evaluation
        self.progress.begin_step()  # so that saving doesn't count as the step's time

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.state.step = state.global_step
        control.should_evaluate = self.evaluator.is_due()

    def on_log(self, *_: Any, **context: Any) -> None:
        self.progress.record(context["logs"])
        tracking.hide_token_accuracy(context["logs"])

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.evaluator.stop_if_stalled()
        control.should_training_stop |= self.state.stopped_early

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.checkpointer.save_if_due()

    def _announce(self) -> None:
        recipe, plan = self.state.recipe, self.state.plan
        counts = sharding.count_parameters(self.task.model)
        described = {**self.description, "parameters": counts}
        ranks.on_first(lambda: self.folder.describe(described | self.clock.start_recording()))
        ranks.say(
            f"{recipe.task} with {recipe.method}: {self.state.order.steps:,} steps, "
            f"{ranks.world_size()} x {ranks.device().type}, {plan.precision}, {plan.layout.in_words}"
        )
        if self.resume.step:
            ranks.say(f"resuming after step {self.resume.step}")

    def _trained_state(self) -> TrainedState:
        task, plan = self.task, self.state.plan
        tensors = TrainedTensors(task.model, task.optimizer, plan.layout.sharding)
        if plan.precision != "fp16":
            return TrainedState(tensors, task.lr_scheduler)
        if task.accelerator.scaler:
            return TrainedState(tensors, task.lr_scheduler, torch_scaler=task.accelerator.scaler)
        return TrainedState(tensors, task.lr_scheduler, zero_scaler=task.optimizer.optimizer.loss_scaler)
