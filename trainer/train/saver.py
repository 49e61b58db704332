"""Decides when a run saves a checkpoint, and restores one when it resumes."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trainer.checkpoints.marked import Damaged
from trainer.checkpoints.store import CheckpointStore, SavedCheckpoint
from trainer.checkpoints.tensors import TrainedTensors
from trainer.checkpoints.upload import CheckpointUpload
from trainer.distributed import interruption, ranks
from trainer.errors import BadInput, Problem
from trainer.runs.folder import RunFolder, checkpoint_name
from trainer.runs.ranking import best_step
from trainer.tasks.base import Task
from trainer.train.progress import History

DEFAULT_MINUTES = 10
STATE = "state.json"


class BestStepLost(BadInput):
    """Says that the checkpoint of the step that `eval.best` chose is missing or damaged."""


def saved_history(checkpoint: SavedCheckpoint | None) -> History:
    return History(**_state(checkpoint)["history"]) if checkpoint else History()


def _state(checkpoint: SavedCheckpoint) -> Any:
    return json.loads((checkpoint.folder / STATE).read_bytes())


class Saver(TrainerCallback):
    """Saves between steps, when a step's metrics and evaluation are in the history. One upload at a time."""

    def __init__(
        self,
        task: Task,
        store: CheckpointStore,
        resumed: SavedCheckpoint | None,
        description: dict[str, Any],
        history: History,
        scratch: Path,
    ) -> None:
        self.task, self.store, self.resumed, self.staging = task, store, resumed, scratch / "checkpoint"
        self.description, self.history = description, history
        self.saved_step, self.saved_at = task.steps_done, time.monotonic()
        self.upload: CheckpointUpload | None = None
        self.writing_seconds = 0.0
        self.temporary: int | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        task = self.task
        self.tensors = TrainedTensors(task.model, task.optimizer, task.plan.layout.sharding)
        if self.resumed:
            state = _state(self.resumed)
            self.tensors.load([self.resumed.folder / name for name in self.resumed.names], state["updates"])
            task.lr_scheduler.last_epoch = state["updates"] - 1
            task.lr_scheduler.step()
            if state["loss_scale"] and task.plan.precision == "fp16":
                self._set_loss_scale(state["loss_scale"])
        ranks.on_first(self.store.remove_unfinished)  # after which all ranks have read what they need
        shutil.rmtree(self.store.cache, ignore_errors=True)
        self.saved_at = time.monotonic()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        interruption.worth_saving.set()
        self._save_if_due()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._save_if_due()

    def wait(self) -> None:
        """Waits until the checkpoint that is under way is complete. Every rank must call this."""
        if self.upload:
            self.upload.join()
            self.upload.check()
            ranks.total(0)

    def save_before_stopping(self) -> None:
        """Saves if there is time left, going by the last save. A first one is always tried."""
        self.wait()
        needed = self.writing_seconds + self.upload.seconds if self.upload else 0
        needed, left = max(ranks.gather(needed)), min(ranks.gather(interruption.seconds_left()))
        if needed < left:
            self._save()
            self.wait()
        elif self.task.state.global_step > self.saved_step:
            ranks.say(f"not saving again: that takes {needed:.0f} s, and {max(0, left):.0f} s are left")

    def restore_best(self) -> int:
        """Gives the model the weights of the best step, and returns its number. Every rank must call this.

        Raises BestStepLost, and leaves the last step's weights, if that checkpoint is damaged.
        """
        last: int = self.task.state.global_step
        best = self._best_until(last) or last
        if best == last:
            return last
        self._save()  # now, so that an interruption can't save the best step's weights as the last's
        self.wait()
        try:
            checkpoint = self.store.intact(best)
        except Damaged as damage:
            message = (
                f"the best step, {best}, can't be restored: {damage}. The run isn't finished, and its model/ "
                f"holds the last step, {last}. Restore this checkpoint, or remove it and the later ones to "
                "train those steps again; then start the run again"
            )
            path = self.store.place.folder.path / checkpoint_name(best)
            raise BestStepLost(Problem(message, "eval.best", str(path))) from None
        self.tensors.load_weights([checkpoint.folder / name for name in checkpoint.names])
        ranks.total(0)
        shutil.rmtree(self.store.cache, ignore_errors=True)
        return best

    def save_last(self) -> None:
        """Saves the last step, so that no later failure has it trained again. Every rank must call this."""
        if self.task.state.global_step > self.saved_step:
            self.temporary = self.task.state.global_step
            self._save(extra=1)
        self.wait()

    def remove_temporary(self) -> None:
        """Removes the checkpoint that `save_last` added. Call it on one rank, once the run is finished."""
        if self.temporary:
            with suppress(OSError):
                self.store.remove(self.temporary)

    def _save_if_due(self) -> None:
        if self.upload:
            self.upload.check()
        every = self.task.recipe.checkpoint
        if steps := every.every_steps or (every.every_epochs or 0) * self.task.order.steps_per_epoch:
            due = self.task.state.global_step % steps == 0
        else:  # Rank 0's upload is the last to end, so it knows whether training would have to wait.
            late = (time.monotonic() - self.saved_at) / 60 >= (every.every_minutes or DEFAULT_MINUTES)
            due = ranks.total(ranks.rank() == 0 and late and not (self.upload and self.upload.is_alive()))
        step, evaluated = self.task.state.global_step, "eval_loss" in self.history.latest
        if due or (evaluated and self._best_until(step) == step):
            self._save()

    def _best_until(self, step: int) -> int | None:
        recipe = self.task.recipe
        return best_step(self.history.steps, recipe.stopping_criterion, step) if recipe.eval.best else None

    def _save(self, extra: int = 0) -> None:
        """Keeps `extra` more checkpoints than the recipe asks for."""
        step, began = self.task.state.global_step, time.monotonic()
        if step <= self.saved_step:
            return
        self.wait()
        self.saved_step, self.saved_at = step, time.monotonic()
        self._write_files()
        now = time.monotonic()
        self.writing_seconds = now - self.saved_at
        keep = self.task.recipe.checkpoint.keep + extra
        self.upload = CheckpointUpload(self.store, step, self.staging, keep, now - began, self._best_until)
        self.upload.start()

    def _write_files(self) -> None:
        self.staging.mkdir()
        self.tensors.save(self.staging)
        if ranks.rank() == 0:
            state = {
                "updates": self.task.lr_scheduler.last_epoch,  # fp16 skips a step whose gradient overflows
                "loss_scale": self._loss_scale(),
                "history": vars(self.history),
            }
            (self.staging / STATE).write_text(json.dumps(state))  # unindented, which is far quicker
            RunFolder(self.staging).describe(self.description)  # the run's own may be torn by a later attempt

    def _loss_scale(self) -> float | None:
        if self.task.plan.precision != "fp16":
            return None
        scaler = self.task.accelerator.scaler
        return float(scaler.get_scale() if scaler else self.task.optimizer.optimizer.loss_scaler.cur_scale)

    def _set_loss_scale(self, scale: float) -> None:
        if scaler := self.task.accelerator.scaler:
            scaler.load_state_dict({**scaler.state_dict(), "scale": scale})
        else:
            self.task.optimizer.optimizer.loss_scaler.cur_scale = scale
