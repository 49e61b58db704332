"""Defines the interface to a run's files, on disk or in a bucket. Names are relative to the run folder."""

import io
import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO

from trainer import activity
from trainer.runs.folder import RunFolder, files_in, in_parallel


class RunStorage(ABC):
    """The store of a run's files. Failures are OSErrors; nothing changes once a later start takes over."""

    downloads = False
    """Whether `fetch` makes a copy, which each node then needs its own of."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @abstractmethod
    def names(self, prefix: str) -> list[str]:
        """Lists the files under a folder, relative to it."""

    @abstractmethod
    def fetch(self, name: str, cache: Path) -> Path:
        """Returns the file's local path, after a download to `cache` if need be. It may not exist."""

    def put(self, name: str, source: Path) -> None:
        self.folder.require_lead()
        with _ActivityReader(io.FileIO(source)) as content:
            self._put(name, content, source.stat().st_size)

    def put_all(self, prefix: str, source: Path) -> None:
        in_parallel(lambda name: self.put(f"{prefix}/{name}", source / name), files_in(source))

    def remove(self, name: str) -> None:
        """Removes a file, if it exists."""
        self.folder.require_lead()
        self._remove(name)

    def remove_all(self, prefix: str) -> None:
        in_parallel(lambda name: self.remove(f"{prefix}/{name}"), self.names(prefix))

    @abstractmethod
    def _put(self, name: str, content: BinaryIO, size: int) -> None: ...

    @abstractmethod
    def _remove(self, name: str) -> None: ...


class _ActivityReader(io.BufferedReader):
    """A file that reports each read to the watchdog, so that a slow transfer isn't taken for a hang."""

    def read(self, size: int | None = -1, /) -> bytes:
        activity.pulse()
        return super().read(size)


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
