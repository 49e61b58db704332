"""When a run saves, and how it picks up again."""

from __future__ import annotations

import json
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trainer import interruption, ranks
from trainer.checkpoints.store import Store
from trainer.checkpoints.tensors import TrainedTensors
from trainer.progress import History, Progress
from trainer.run_folder import RunFolder, write_json
from trainer.tasks.base import Task

DEFAULT_MINUTES = 10
STATE = "state.json"


def saved_history(store: Store, step: int) -> History:
    return History(**_state(store, step)["history"]) if step else History()


def _state(store: Store, step: int) -> Any:
    return json.loads((store.folder(step) / STATE).read_bytes())


class Saver(TrainerCallback):
    """Saves between steps, when a step's metrics and evaluation are in the history."""

    def __init__(
        self, task: Task, store: Store, description: dict[str, Any], progress: Progress, scratch: Path
    ) -> None:
        self.task, self.store, self.progress, self.staging = task, store, progress, scratch / "checkpoint"
        self.description = description
        self.saved_step, self.saved_at = task.steps_done, time.monotonic()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        task = self.task
        self.tensors = TrainedTensors(task.model, task.optimizer, task.setup.layout.sharding)
        self.saved_at = time.monotonic()
        if task.steps_done:
            state = _state(self.store, task.steps_done)
            self.tensors.load(self.store.folder(task.steps_done), state["updates"])
            task.lr_scheduler.last_epoch = state["updates"] - 1
            task.lr_scheduler.step()
            if state["loss_scale"] and task.setup.precision == "fp16":
                self._set_loss_scale(state["loss_scale"])

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._stop_if_asked()
        if self._due():
            self._save()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._stop_if_asked()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._due():
            self._save()

    def _stop_if_asked(self) -> None:
        if ranks.total(interruption.requested.is_set()):
            self._save()
            raise interruption.Interrupted(f"stopped after step {self.saved_step}; start it again to resume")

    def _due(self) -> bool:
        every = self.task.recipe.checkpoint
        if steps := every.every_steps or (every.every_epochs or 0) * self.task.order.steps_per_epoch:
            return bool(self.task.state.global_step % steps == 0)
        minutes = (time.monotonic() - self.saved_at) / 60
        return bool(ranks.total(minutes >= (every.every_minutes or DEFAULT_MINUTES)))

    def _save(self) -> None:
        step = self.task.state.global_step
        if step == self.saved_step:
            return
        ranks.on_first(lambda: self.store.remove(step))
        files = {name: entry for own in ranks.on_each(self._write_files) for name, entry in own.items()}
        ranks.on_first(lambda: self.store.complete(step, files, self.task.recipe.checkpoint.keep))
        ranks.on_first(self.progress.write)
        self.saved_step, self.saved_at = step, time.monotonic()
        ranks.say(f"saved checkpoint step-{step}")

    def _write_files(self) -> dict[str, Any]:
        self.staging.mkdir()
        self.tensors.save(self.staging)
        if ranks.rank() == 0:
            state = {
                "updates": self.task.lr_scheduler.last_epoch,  # fp16 skips a step whose gradient overflows
                "loss_scale": self._loss_scale(),
                "history": asdict(self.progress.history),
            }
            write_json(self.staging / STATE, state)
            RunFolder(self.staging).describe(self.description)  # the run's own may be torn by a later attempt
        files = self.store.add_files(self.task.state.global_step, self.staging)
        shutil.rmtree(self.staging)
        return files

    def _loss_scale(self) -> float | None:
        if self.task.setup.precision != "fp16":
            return None
        scaler = self.task.accelerator.scaler
        return float(scaler.get_scale() if scaler else self.task.optimizer.optimizer.loss_scaler.cur_scale)

    def _set_loss_scale(self, scale: float) -> None:
        if scaler := self.task.accelerator.scaler:
            scaler.load_state_dict({**scaler.state_dict(), "scale": scale})
        else:
            self.task.optimizer.optimizer.loss_scaler.cur_scale = scale
