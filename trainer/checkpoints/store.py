"""Finds, checks and prunes a run's checkpoints. One counts once it has a marker that its files match."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.checkpoints.marked import Damaged, MarkedFolder
from trainer.distributed import ranks
from trainer.runs.folder import CHECKPOINTS, MARKER, STEP_FILE, checkpoint_name
from trainer.storage.base import RunStorage

BestUntil = Callable[[int], int | None]  # gives the best step up to a step, if the run keeps one


def no_best(step: int) -> None:
    return None


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint that has been checked, and can be read on this node."""

    step: int
    folder: Path
    names: list[str]
    """As the marker has them. An attempt with more ranks may have left further files in the folder."""


class CheckpointStore:
    def __init__(self, place: RunStorage, cache: Path) -> None:
        """`cache` is on local disk, and the same for all ranks of a node."""
        self.place, self.cache = place, cache
        self.passed_over: set[int] = set()

    def steps(self) -> dict[int, list[str]]:
        """Returns the files of each step, newest first, complete or not."""
        steps = defaultdict(list)
        for name in self.place.names(CHECKPOINTS):
            if match := STEP_FILE.fullmatch(name):
                steps[int(match[1])].append(match[2])
        return dict(sorted(steps.items(), reverse=True))

    def newest(self) -> SavedCheckpoint | None:
        """Returns the newest intact checkpoint. Every rank must call this; they share the reading."""
        for step in ranks.on_first(self.steps):
            if checkpoint := self.checked(step):
                return checkpoint
            self.passed_over.add(step)
        return None

    def add_files(self, step: int, source: Path) -> dict[str, Any]:
        """Uploads one rank's files from local disk, and returns their entries for the marker."""
        return self._folder(step).add_files(source)

    def complete(self, step: int, files: dict[str, Any]) -> None:
        self._folder(step).complete({"step": step, "files": files})
        self.passed_over.discard(step)

    def prune(self, step: int, files: dict[str, Any], keep: int, best_until: BestUntil = no_best) -> None:
        """Removes old, incomplete and damaged checkpoints, once that of `step` is complete."""
        steps = self.steps()
        intact = [other for other in steps if MARKER in steps[other] and other not in self.passed_over]
        newest = [other for other in intact if other <= step][:keep]
        # A run that resumes from any of these may still end with what was its best step then.
        for other in steps.keys() - {*newest, *map(best_until, newest)}:
            self._folder(other).remove()
        for name in set(steps[step]) - {MARKER, *files}:
            self.place.remove(f"{checkpoint_name(step)}/{name}")
        self._remove_empty_folders()

    def remove_unfinished(self) -> None:
        """Removes what killed saves left, which would fill the disk. No save may be under way."""
        for step, names in self.steps().items():
            if MARKER not in names:
                self._folder(step).remove()
        self._remove_empty_folders()

    def _remove_empty_folders(self) -> None:
        """Removes the folders that a kill left empty. In a bucket, only the mount shows them."""
        self.place.folder.require_lead()
        with suppress(OSError):
            for folder in self.place.folder.path.glob(checkpoint_name("*")):
                with suppress(OSError):  # It holds files.
                    folder.rmdir()

    def _folder(self, step: int) -> MarkedFolder:
        return MarkedFolder(self.place, checkpoint_name(step), self.cache)

    def remove(self, step: int) -> None:
        self._folder(step).remove()
        with suppress(OSError):  # It holds others.
            (self.place.folder.path / CHECKPOINTS).rmdir()

    def intact(self, step: int) -> SavedCheckpoint:
        """Raises Damaged if it isn't. Every rank must call this."""
        folder, marker = self._folder(step).checked()
        return SavedCheckpoint(step, folder, list(marker["files"]))

    def checked(self, step: int) -> SavedCheckpoint | None:
        try:
            return self.intact(step)
        except Damaged as damage:
            ranks.say(f"warning: passing over checkpoint step-{step}: {damage}")
            return None
