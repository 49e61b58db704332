"""Defines what a checkpoint holds, and gives it back to a run that resumes. Nothing else reads one.

Random state and the position in the data aren't saved: both follow from the step's number.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from trainer.checkpoints.staging import StagingFolder
from trainer.checkpoints.store import CheckpointStore, SavedCheckpoint
from trainer.checkpoints.tensors import TrainedTensors
from trainer.distributed import ranks
from trainer.runs.folder import Description, RunFolder
from trainer.tasks.state import History

STATE = "state.json"


@dataclass(frozen=True)
class TrainedState:
    """All that a step changes: the weights, the optimizer's moments, the schedule and fp16's loss scale."""

    tensors: TrainedTensors
    scheduler: Any
    torch_scaler: Any = None
    """Set in fp16 under DDP."""
    zero_scaler: Any = None
    """Set in fp16 under ZeRO."""

    def save(self, staging: StagingFolder, history: History, description: dict[str, Any]) -> None:
        """Writes this rank's files of a checkpoint."""
        folder = staging.path
        folder.mkdir(exist_ok=True)
        self.tensors.save(staging)
        if ranks.rank() == 0:
            state = {
                "updates": self.scheduler.last_epoch,  # fp16 skips a step whose gradient overflows
                "loss_scale": self._loss_scale(),
                "history": vars(history),
            }
            (folder / STATE).write_text(json.dumps(state))  # unindented, which is far quicker
            RunFolder(folder).describe(description)  # the run's own may be torn by a later attempt

    def load(self, files: list[Path], updates: int, loss_scale: float | None) -> None:
        self.tensors.load(files, updates)
        self.scheduler.last_epoch = updates - 1
        self.scheduler.step()
        if loss_scale and self.torch_scaler:
            self.torch_scaler.load_state_dict({**self.torch_scaler.state_dict(), "scale": loss_scale})
        elif loss_scale and self.zero_scaler:
            self.zero_scaler.cur_scale = loss_scale

    def _loss_scale(self) -> float | None:
        if self.torch_scaler:
            return float(self.torch_scaler.get_scale())
        return float(self.zero_scaler.cur_scale) if self.zero_scaler else None


@dataclass(frozen=True)
class ResumePoint:
    """Where a start of a run begins: at its newest intact checkpoint, or else at step 0."""

    checkpoint: SavedCheckpoint | None = None
    description: Description = field(default_factory=Description)
    """The checkpoint's copy of run.json, with the choices, the precision and the W&B id to keep."""

    @classmethod
    def find(cls, store: CheckpointStore) -> Self:
        """Every rank must call this."""
        checkpoint = store.newest()
        return cls(checkpoint, RunFolder(checkpoint.folder).description()) if checkpoint else cls()

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def history(self, rows_changed_after_step: int | None) -> History:
        history = History(**self._state().get("history", {}))
        if step := rows_changed_after_step:
            ranks.say(f"its rows differ since step {step}, so its held-out figures no longer compare")
            history.before.clear()
            for line in history.steps[:step]:  # renamed, so that no later figure is compared with them
                for key in [key for key in line if key.startswith("eval_")]:
                    line[f"earlier_{key}"] = line.pop(key)
        return history

    def restore(self, trained: TrainedState) -> None:
        """Every rank must call this."""
        if self.checkpoint:
            state = self._state()
            trained.load(self.checkpoint.files, state["updates"], state["loss_scale"])

    def _state(self) -> Any:
        return json.loads((self.checkpoint.folder / STATE).read_bytes()) if self.checkpoint else {}
