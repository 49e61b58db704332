"""Stores a run's files on a local disk or on NFS."""

import os
import shutil
from pathlib import Path
from typing import BinaryIO

from trainer.storage.base import RunStorage, files_in


class DiskStorage(RunStorage):
    """A run's files on a local disk or on NFS."""

    def names(self, prefix: str) -> list[str]:
        return files_in(self.folder.path / prefix)

    def fetch(self, name: str, cache: Path) -> Path:
        return self.folder.path / name

    def remove_all(self, prefix: str) -> None:
        super().remove_all(prefix)
        shutil.rmtree(self.folder.path / prefix, ignore_errors=True)  # NFS keeps a file that is still open

    def _put(self, name: str, content: BinaryIO, size: int) -> None:
        target = self.folder.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file, 2**23)
            file.flush()
            os.fsync(file.fileno())  # what a marker vouches for must outlast the machine

    def _remove(self, name: str) -> None:
        (self.folder.path / name).unlink(missing_ok=True)
