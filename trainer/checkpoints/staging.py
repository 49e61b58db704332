"""Holds a checkpoint's files from the pause in which they are written until they have been uploaded.

A file in memory is a memfd, with a link to it in the folder. Unlike one in /dev/shm, it goes with its
process however that ends, and so can't take the memory of the next start.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trainer.checkpoints import host_memory
from trainer.distributed import ranks
from trainer.sizing.saving import COPY_RATE

PROBE_SHARE, MOST_PROBE_BYTES = 0.02, 2**26  # of what would go to a disk whose speed isn't known yet


class StagingFolder:
    """One rank's folder for a checkpoint: in host memory as far as there is room, and else on local disk."""

    def __init__(self, path: Path, peak: int = 0, writers: int = 1) -> None:
        """`peak` is the host memory that a rank may need to train. So many `writers` share this node."""
        self.path, self.peak, self.writers = path, peak, writers
        self._descriptors: list[int] = []
        self._memory, self._disk = _Speed(), _Speed()

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[BinaryIO]:
        """Yields a new file, for about `size` bytes."""
        self.path.mkdir(exist_ok=True)
        began, in_memory = time.monotonic(), size <= self._room()
        with self._in_memory(name) if in_memory else self._on_disk(name) as file:
            yield file
        (self._memory if in_memory else self._disk).add(size, time.monotonic() - began)

    def clear(self) -> None:
        shutil.rmtree(self.path)
        while self._descriptors:
            os.ftruncate(descriptor := self._descriptors.pop(), 0)  # A forked worker may have it open too.
            os.close(descriptor)

    def expected_seconds(self, sizes: Sequence[int]) -> float:
        """Returns how long files of these sizes would take to write now. The folder must be clear."""
        room, in_memory = self._room(), 0
        for size in sizes:
            if in_memory + size <= room:
                in_memory += size
        seconds = in_memory / (self._memory.rate or COPY_RATE)
        if on_disk := sum(sizes) - in_memory:
            seconds += on_disk / (self._disk.rate or self._probe_disk(on_disk))
        return seconds

    def _room(self) -> int:
        """Returns this rank's share. It is asked before each file, since the other ranks write too."""
        if sys.platform != "linux":
            return -1
        growth = max(0, self.peak - host_memory.held()) * ranks.on_this_node()
        return (host_memory.room() - growth) // self.writers

    def _in_memory(self, name: str) -> BinaryIO:
        self._descriptors.append(descriptor := os.memfd_create(name))
        (self.path / name).symlink_to(f"/proc/self/fd/{descriptor}")
        return os.fdopen(descriptor, "wb", closefd=False)

    def _on_disk(self, name: str) -> BinaryIO:
        return (self.path / name).open("wb")

    def _probe_disk(self, size: int) -> float:
        """Measures the disk's rate behind the page cache, for which such a host has little room."""
        self.path.mkdir(exist_ok=True)
        probe = os.urandom(1 + min(MOST_PROBE_BYTES, int(size * PROBE_SHARE)))
        began = time.monotonic()
        with self._on_disk("probe") as file:
            file.write(probe)
            file.flush()
            os.fsync(file.fileno())
        self._disk.add(len(probe), time.monotonic() - began)
        self.clear()
        return self._disk.rate


class _Speed:
    """The bytes that have been written to one medium, and the seconds that they took."""

    def __init__(self) -> None:
        self.size, self.seconds = 0, 0.0

    def add(self, size: int, seconds: float) -> None:
        self.size, self.seconds = self.size + size, self.seconds + seconds

    @property
    def rate(self) -> float:
        """Bytes a second, or 0 if none have been written."""
        return self.size / self.seconds if self.size else 0
