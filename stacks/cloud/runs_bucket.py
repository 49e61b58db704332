"""Reads and writes the folders in an environment's bucket, such as those of its runs."""

from __future__ import annotations

import base64
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import google_crc32c
from google.api_core import exceptions

from stacks.cloud import buckets
from stacks.config.target import Target
from trainer.runs.folder import ANY_RUN, ENDED_JSON, FIRST_START, RUN_JSON, RUNS, run_of, run_path
from trainer.storage import client
from trainer.storage.client import PATIENTLY, PROMPTLY

# What shows that a run has begun. Cloud Storage takes no `/` inside braces, so one glob can't hold both.
BEGUN = f"{ANY_RUN}/{{{RUN_JSON},{ENDED_JSON}}}", f"{ANY_RUN}/{FIRST_START}"


class RunsBucket:
    """The Cloud Storage bucket that holds an environment's run folders."""

    def __init__(self, target: Target) -> None:
        self.target, self.objects = target, buckets.bucket(target.bucket)

    def runs(self) -> set[str]:
        """Returns the ids of the runs that have begun. An environment that was never up has no bucket."""
        with self.translate_errors(), contextlib.suppress(exceptions.NotFound):
            lists = (self.objects.list_blobs(prefix=f"{RUNS}/", match_glob=g, **PROMPTLY) for g in BEGUN)
            return {run_of(blob.name) for blobs in lists for blob in blobs}
        return set()

    def folder(self, run: str) -> BucketFiles:
        return BucketFiles(self, f"{run_path(run)}/")

    def translate_errors(self) -> contextlib.AbstractContextManager[None]:
        """Turns a failed request into one line."""
        return buckets.translate_errors(self.target.bucket)


@dataclass(frozen=True)
class BucketFiles:
    """The files of one folder, such as a run's, in a bucket."""

    bucket: RunsBucket
    prefix: str

    def __str__(self) -> str:
        return f"gs://{self.bucket.target.bucket}/{self.prefix}"

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: blob.size for name, blob in self._listed(folder).items()}

    def holds(self, name: str, local: Path) -> bool:
        return self._checksums.get(name) == checksum(local)

    @cached_property
    def _checksums(self) -> dict[str, bytes]:
        return {name: base64.b64decode(blob.crc32c) for name, blob in self._listed("").items()}

    def read(self, name: str, last: int | None = None) -> bytes:
        empty = exceptions.NotFound, exceptions.RequestRangeNotSatisfiable
        with self.bucket.translate_errors(), contextlib.suppress(*empty):
            return bytes(self._blob(name).download_as_bytes(start=-last if last else None, **PROMPTLY))
        return b""

    def age(self, name: str) -> float | None:
        with self.bucket.translate_errors():
            blob = self.bucket.objects.get_blob(self.prefix + name, **PROMPTLY)
        return time.time() - blob.updated.timestamp() if blob and blob.updated else None

    def write(self, name: str, content: bytes) -> None:
        with self.bucket.translate_errors():
            self._blob(name).upload_from_string(content, **PROMPTLY)

    def upload(self, name: str, local: Path) -> None:
        with self.bucket.translate_errors():
            client.upload(self._blob(name), local, **PATIENTLY)

    def remove(self, names: Iterable[str]) -> None:
        """Removes these files, and the folders that this leaves empty."""
        paths = [self.prefix + name for name in names]
        with self.bucket.translate_errors():
            for path in paths:
                with contextlib.suppress(exceptions.NotFound):
                    self.bucket.objects.blob(path).delete(**PATIENTLY)
            client.remove_empty_folders(self.bucket.objects, paths)

    def download(self, name: str, target: Path, size: int = 0) -> bool:
        """Downloads a file. Returns False if it has gone since it was listed, as old checkpoints do."""
        with self.bucket.translate_errors(), contextlib.suppress(exceptions.NotFound):
            client.download(self._blob(name), target, size)
            return True
        return False

    def _blob(self, name: str) -> Any:
        """Returns a new handle. A listing's is tied to one generation, and a live run rewrites its files."""
        return self.bucket.objects.blob(self.prefix + name)

    def _listed(self, folder: str) -> dict[str, Any]:
        with self.bucket.translate_errors(), contextlib.suppress(exceptions.NotFound):
            blobs = self.bucket.objects.list_blobs(prefix=self.prefix + folder, **PROMPTLY)
            # The mount makes an empty object for each folder.
            return {b.name.removeprefix(self.prefix): b for b in blobs if not b.name.endswith("/")}
        return {}


def checksum(path: Path) -> bytes:
    """Returns a local file's CRC32C, as the bucket would give it."""
    crc: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc.update(chunk)
    return bytes(crc.digest())
