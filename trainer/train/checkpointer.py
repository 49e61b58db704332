"""Decides when a run saves a checkpoint, and which step's weights it ends with."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.checkpoints.marked import DamagedFolder
from trainer.checkpoints.staging import StagingFolder
from trainer.checkpoints.store import CheckpointStore, CheckpointUpload
from trainer.distributed import interruption, ranks
from trainer.errors import BadInput, Problem
from trainer.runs.billed_time import SAVING
from trainer.runs.folder import checkpoint_name
from trainer.runs.ranking import best_step
from trainer.sizing import saving
from trainer.tasks.state import TrainingState
from trainer.train.clock import PhaseClock
from trainer.train.progress import peak_memory
from trainer.train.resume import TrainedState


class BestStepLost(BadInput):
    """The error that the checkpoint of the step which `eval.best` chose is missing or damaged."""


class Checkpointer:
    """The callback that saves checkpoints between steps, with one upload under way at a time."""

    def __init__(
        self,
        state: TrainingState,
        store: CheckpointStore,
        description: dict[str, Any],
        clock: PhaseClock,
        scratch: Path,
    ) -> None:
        self.state, self.store, self.description = state, store, description
        self.clock, self.saved_step = clock, state.step
        writers = ranks.on_this_node() if state.plan.layout.shards_optimizer else 1
        self.staging = StagingFolder(scratch / "checkpoint", writers=writers)
        self.upload: CheckpointUpload | None = None
        self.temporary: int | None = None
        self.postponed_until = 0.0

    def begin(self, trained: TrainedState) -> None:
        """Clears away what earlier starts left. Every rank must call this."""
        ranks.on_first(self.store.remove_unfinished)  # after which all ranks have read what they need
        shutil.rmtree(self.store.cache, ignore_errors=True)
        self.trained, self.saved_at = trained, time.monotonic()

    def wait(self) -> None:
        """Waits until the checkpoint that is under way is complete. Every rank must call this."""
        if self.upload:
            with self.clock.during(SAVING):
                self.upload.join()
                self.upload.check()
                ranks.total(0)

    def save_before_stopping(self) -> None:
        """Saves if there is time left, going by the last save. A first one is always tried."""
        self.wait()
        needed = sum(self._expected_seconds()) if self.upload else 0
        left = min(ranks.gather(interruption.seconds_left()))
        if needed < left:
            self._save()
            self.wait()
        elif self.state.step > self.saved_step:
            ranks.say(f"not saving again: that takes {needed:.0f} s, and {max(0, left):.0f} s are left")

    def restore_best(self) -> int:
        """Gives the model the weights of the best step, and returns its number. Every rank must call this.

        Raises BestStepLost, and leaves the last step's weights, if that checkpoint is damaged.
        """
        last = self.state.step
        best = self._best_until(last) or last
        if best == last:
            return last
        self._save()  # now, so that an interruption can't save the best step's weights as the last's
        self.wait()
        try:
            checkpoint = self.store.intact(best)
        except DamagedFolder as damage:
            message = (
                f"the best step, {best}, can't be restored: {damage}. The run isn't finished, and its model/ "
                f"holds the last step, {last}. Restore this checkpoint, or remove it and the later ones to "
                "train those steps again; then start the run again"
            )
            path = self.store.storage.folder.path / checkpoint_name(best)
            raise BestStepLost(Problem(message, "eval.best", str(path))) from None
        self.trained.tensors.load_weights(checkpoint.files)
        ranks.total(0)
        shutil.rmtree(self.store.cache, ignore_errors=True)
        return best

    def save_last(self) -> None:
        """Saves the last step, so that no later failure has it trained again. Every rank must call this."""
        if self.state.step > self.saved_step:
            self.temporary = self.state.step
            self._save(extra=1)
        self.wait()

    def affords_last(self) -> bool:
        """Tells whether `save_last` is worth its wait to a run that is well. Every rank must call this."""
        if self._has_own_interval:
            return True
        self.wait()
        needed, spent = sum(self._expected_seconds()), self.clock.run_seconds
        return ranks.on_first(
            lambda: saving.affords_last_checkpoint(needed, spent[SAVING], sum(spent.values()))
        )

    def remove_temporary(self) -> None:
        """Removes the checkpoint that `save_last` added. Call it on one rank, once the run is finished."""
        if self.temporary:
            with suppress(OSError):
                self.store.remove(self.temporary)

    def save_if_due(self) -> None:
        if self.upload:
            self.upload.check()
        every = self.state.recipe.checkpoint
        if steps := every.every_steps or (every.every_epochs or 0) * self.state.order.steps_per_epoch:
            due = self.state.step % steps == 0
        else:  # Rank 0's upload is the last to end, so it knows whether training would have to wait.
            late = (time.monotonic() - self.saved_at) / 60 >= (every.every_minutes or saving.DEFAULT_MINUTES)
            busy = self.upload and self.upload.is_alive()
            early = time.monotonic() < self.postponed_until
            due = ranks.total(ranks.rank() == 0 and late and not busy and not early) > 0
            due = due and (self._has_own_interval or self._affords_another())
        step, evaluated = self.state.step, "eval_loss" in self.state.history.latest
        if due or (evaluated and self._best_until(step) == step):
            self._save()

    @property
    def _has_own_interval(self) -> bool:
        every = self.state.recipe.checkpoint
        return bool(every.every_minutes or every.every_steps or every.every_epochs)

    def _affords_another(self) -> bool:
        """Postpones a save until waiting for it stays within its share. Every rank must call this.

        Earlier starts count, so a run that is always interrupted before it saves comes to afford a save.
        """
        self.wait()
        (pause, upload), spent, state = self._expected_seconds(), self.clock.run_seconds, self.state
        training_left = (state.order.steps - state.step) * state.history.latest.get("seconds", 0)
        waiting = pause + max(0, upload - training_left)
        delay = saving.seconds_until_affordable(spent[SAVING] + waiting, sum(spent.values()) + waiting)
        delay = ranks.on_first(lambda: delay)
        self.postponed_until = time.monotonic() + min(delay, saving.DEFAULT_MINUTES * 60)  # Room may come.
        return not delay

    def _expected_seconds(self) -> tuple[float, float]:
        """Returns the slowest rank's pause and upload. Every rank must call this, with none under way."""
        sizes = self.trained.tensors.file_sizes
        with self.clock.during(SAVING):
            self.staging.peak = self._host_peak()
            pause = self.staging.expected_seconds(sizes)
            upload = self.upload.seconds if self.upload else sum(sizes) / saving.UPLOAD_RATE
            pauses, uploads = zip(*ranks.gather((pause, upload)), strict=True)
        return max(pauses), max(uploads)

    def _host_peak(self) -> int:
        """Returns the host memory that a rank may need for the steps that run beside an upload."""
        plan = self.state.plan
        need = plan.footprint.need(plan.layout) if plan.footprint else None
        if ranks.on_gpu():
            return need.host if need else 0
        return max(need.device if need else 0, peak_memory())

    def _best_until(self, step: int) -> int | None:
        recipe = self.state.recipe
        if not recipe.eval.best:
            return None
        return best_step(self.state.history.steps, recipe.stopping_criterion, step)

    def _save(self, extra: int = 0) -> None:
        """Keeps `extra` more checkpoints than the recipe asks for."""
        step, began = self.state.step, time.monotonic()
        if step <= self.saved_step:
            return
        with self.clock.during(SAVING):
            self.wait()
            self.saved_step, self.saved_at, self.staging.peak = step, time.monotonic(), self._host_peak()
            self.trained.save(self.staging, self.state.history, self.description)
            ranks.total(0)  # or the next step would wait for the slowest rank, and be timed with that
        keep, pause = self.state.recipe.checkpoint.keep + extra, time.monotonic() - began
        self.upload = CheckpointUpload(self.store, step, self.staging, keep, pause, self._best_until)
        self.upload.start()
