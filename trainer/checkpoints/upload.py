"""Uploads a checkpoint from local disk to the run folder, while training goes on."""

import json
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.checkpoints.store import BestUntil, CheckpointStore, no_best
from trainer.distributed import ranks


class CheckpointUpload(threading.Thread):
    """One rank's upload of a checkpoint. Rank 0's waits for the others, and writes the marker."""

    def __init__(
        self,
        store: CheckpointStore,
        step: int,
        staging: Path,
        keep: int,
        pause: float,
        best_until: BestUntil = no_best,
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
        shutil.rmtree(self.staging)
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
            return self.store.add_files(self.step, self.staging)
        except OSError:
            if not self.store.place.downloads:  # on a full disk, the next start needs the room
                with suppress(OSError):
                    self.store.remove_unfinished()
            raise
