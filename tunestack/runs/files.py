"""Defines how a run folder's files are read, wherever they are, and reads those on this machine."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class Files(Protocol):
    def sizes(self, folder: str = "") -> dict[str, int]:
        """Returns the size in bytes of each file under `folder`, by its path in the run folder."""

    def read(self, name: str, last: int | None = None) -> bytes:
        """Returns all of a file, or its `last` bytes; nothing if there is no such file."""

    def age(self, name: str) -> float | None:
        """Returns the seconds since a file was last written, or None if there is no such file."""


@dataclass(frozen=True)
class LocalFiles:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def sizes(self, folder: str = "") -> dict[str, int]:
        files = filter(Path.is_file, (self.path / folder).rglob("*"))
        return {file.relative_to(self.path).as_posix(): file.stat().st_size for file in files}

    def read(self, name: str, last: int | None = None) -> bytes:
        with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - last) if last else 0)
            return file.read()
        return b""

    def age(self, name: str) -> float | None:
        with suppress(FileNotFoundError):
            return time.time() - (self.path / name).stat().st_mtime
        return None
