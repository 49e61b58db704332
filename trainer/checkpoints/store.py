"""Uploads, finds, checks and prunes a run's checkpoints."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.checkpoints.marked import DamagedFolder, MarkedFolder
from trainer.checkpoints.staging import StagingFolder
from trainer.distributed import ranks
from trainer.runs.folder import CHECKPOINTS, MARKER, STEP_FILE, checkpoint_name
from trainer.storage.base import RunStorage

BestUntil = Callable[[int], int | None]  # gives the best step up to a step, if the run keeps one


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that has been checked, and can be read on this node."""

    step: int
    folder: Path
    files: list[Path]
    """As the marker has them. An attempt with more ranks may have left further files in the folder."""


class CheckpointStore:
    """A run's checkpoints, on disk or in the bucket. One counts once it has a marker that its files match."""

    def __init__(self, storage: RunStorage, cache: Path) -> None:
        """`cache` is on local disk, and the same for all ranks of a node."""
        self.storage, self.cache = storage, cache
        self.passed_over: set[int] = set()

    def steps(self) -> dict[int, list[str]]:
        """Returns the files of each step, newest first, complete or not."""
        steps = defaultdict(list)
        for name in self.storage.names(CHECKPOINTS):
            if match := STEP_FILE.fullmatch(name):
                steps[int(match[1])].append(match[2])
        return dict(sorted(steps.items(), reverse=True))

    def newest(self) -> SavedCheckpoint | None:
        """Returns the newest intact checkpoint. Every rank must call this; they share the reading."""
        for step in ranks.on_first(self.steps):
            try:
                return self.intact(step)
            except DamagedFolder as damage:
                ranks.say(f"warning: passing over checkpoint step-{step}: {damage}")
                self.passed_over.add(step)
        return None

    def add_files(self, step: int, source: Path) -> dict[str, Any]:
        """Uploads one rank's staged files, and returns their entries for the marker."""
        return self._folder(step).add_files(source)

    def complete(self, step: int, files: dict[str, Any]) -> None:
        self._folder(step).complete({"step": step, "files": files})
        self.passed_over.discard(step)

    def prune(self, step: int, files: dict[str, Any], keep: int, best_until: BestUntil) -> None:
        """Removes old, incomplete and damaged checkpoints, once that of `step` is complete."""
        steps = self.steps()
        intact = [other for other in steps if MARKER in steps[other] and other not in self.passed_over]
        newest = [other for other in intact if other <= step][:keep]
        # A run that resumes from any of these may still end with what was its best step then.
        for other in steps.keys() - {*newest, *map(best_until, newest)}:
            self._folder(other).remove()
        for name in set(steps[step]) - {MARKER, *files}:
            self.storage.remove(f"{checkpoint_name(step)}/{name}")
        self._remove_empty_folders()

    def remove_unfinished(self) -> None:
        """Removes what killed saves left, which would fill the disk. No save may be under way."""
        for step, names in self.steps().items():
            if MARKER not in names:
                self._folder(step).remove()
        self._remove_empty_folders()

    def _remove_empty_folders(self) -> None:
        """Removes the folders that a kill left empty. In a bucket, only the mount shows them."""
        self.storage.folder.require_lead()
        with suppress(OSError):
            for folder in self.storage.folder.path.glob(checkpoint_name("*")):
                with suppress(OSError):  # It holds files.
                    folder.rmdir()

    def _folder(self, step: int) -> MarkedFolder:
        return MarkedFolder(self.storage, checkpoint_name(step), self.cache)

    def remove(self, step: int) -> None:
        self._folder(step).remove()
        with suppress(OSError):  # It holds others.
            (self.storage.folder.path / CHECKPOINTS).rmdir()

    def intact(self, step: int) -> SavedCheckpoint:
        """Raises DamagedFolder if it isn't. Every rank must call this."""
        folder, marker = self._folder(step).checked()
        return SavedCheckpoint(step, folder, [folder / name for name in marker["files"]])


class CheckpointUpload(threading.Thread):
    """One rank's upload of a checkpoint while training goes on. Rank 0's writes the marker, last."""

    def __init__(
        self,
        store: CheckpointStore,
        step: int,
        staging: StagingFolder,
        keep: int,
        pause: float,
        best_until: BestUntil,
    ) -> None:
        """`pause` is how long training has waited for this checkpoint."""
        super().__init__(daemon=True)
        self.store, self.step, self.staging, self.keep, self.pause = store, step, staging, keep, pause
        self.best_until = best_until
        self.seconds = 0.0
        """From its start to the marker."""
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._send()
        except Exception as error:
            self.error = error

    def check(self) -> None:
        if self.error:
            raise self.error

    def _send(self) -> None:
        began = time.monotonic()
        files = self._add_files()
        self.staging.clear()
        # Collectives belong to the main thread, so the ranks report through the store.
        store, keys = ranks.store(), [f"files/{self.step}/{rank}" for rank in range(ranks.world_size())]
        if ranks.rank() > 0:
            store.set(keys[ranks.rank()], json.dumps(files))
            return
        for key in keys[1:]:
            while not store.check([key]):
                time.sleep(0.02)
            files |= json.loads(store.get(key))
            store.delete_key(key)
        self.store.complete(self.step, files)
        self.seconds = time.monotonic() - began
        ranks.say(
            f"saved checkpoint step-{self.step}: training waited {self.pause:.2f} s, "
            f"and the upload took {self.seconds:.1f} s"
        )
        self.store.prune(self.step, files, self.keep, self.best_until)

    def _add_files(self) -> dict[str, Any]:
        try:
            return self.store.add_files(self.step, self.staging.path)
        except OSError:
            if not self.store.storage.downloads:  # on a full disk, the next start needs the room
                with suppress(OSError):
                    self.store.remove_unfinished()
            raise
