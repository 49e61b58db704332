"""Stores a run's files in Cloud Storage, and checks each transfer against its CRC32C."""

import datetime
import errno
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar

import requests
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError
from google.cloud.storage.exceptions import InvalidResponse

from trainer import activity
from trainer.internals import google_storage
from trainer.location import BucketPath
from trainer.runs.folder import RESUMING, RunFolder
from trainer.storage import client
from trainer.storage.base import RunStorage
from trainer.storage.client import PERSISTENTLY, open_bucket, retry_if_damaged

T = TypeVar("T")

CHUNK_BYTES = 32 * 2**20  # of a large file: held in memory, and sent again if it fails
_FAILURES = exceptions.GoogleAPIError, GoogleAuthError, InvalidResponse, requests.RequestException


class BucketStorage(RunStorage):
    """A run's files in a Cloud Storage bucket."""

    downloads = True

    def __init__(self, folder: RunFolder, url: str) -> None:
        super().__init__(folder)
        self.url = url
        path = BucketPath(url)
        self.prefix = path.name
        self.objects = self._ask(lambda: open_bucket(path.bucket))
        google_storage.on_each_response(self.objects, activity.pulse)  # A slow transfer is no hang.

    def names(self, prefix: str) -> list[str]:
        inside = f"{self.prefix}/{prefix}/"
        blobs = self._ask(lambda: list(self.objects.list_blobs(prefix=inside, **PERSISTENTLY)))
        # The mount makes an empty object for each folder.
        return [blob.name.removeprefix(inside) for blob in blobs if not blob.name.endswith("/")]

    def fetch(self, name: str, cache: Path) -> Path:
        target = cache / name
        target.parent.mkdir(parents=True, exist_ok=True)

        def download() -> None:
            try:
                blob = self._blob(name)
                blob.reload(**PERSISTENTLY)
                client.download(blob, target, blob.size, **PERSISTENTLY)
            except exceptions.NotFound:
                target.unlink(missing_ok=True)

        self._ask(download)
        return target

    def put(self, name: str, source: Path) -> None:
        if source.stat().st_size < client.LARGE_BYTES:
            super().put(name, source)
        else:
            self.folder.require_lead()
            self._ask(lambda: client.upload_in_slices(self._blob(name), source, **PERSISTENTLY))

    def remove_all(self, prefix: str) -> None:
        """Removes the files, then their folders, which a hierarchical namespace would go on listing."""
        inside = {up for name in self.names(prefix) for up in PurePosixPath(name).parents}
        folders = {str(prefix / up) for up in {*inside, PurePosixPath()}}
        super().remove_all(prefix)
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # A flat bucket refuses this.
                self._ask(partial(google_storage.delete_folder, self.objects, f"{self.prefix}/{folder}/"))

    def let_checkpoints_expire(self) -> None:
        self._ask(lambda: start_clock(self.objects, self.prefix, **PERSISTENTLY))

    def _put(self, name: str, content: BinaryIO, size: int) -> None:
        def upload() -> None:
            blob = self._blob(name, chunk_size=CHUNK_BYTES)
            blob.upload_from_file(content, rewind=True, size=size, checksum="crc32c", **PERSISTENTLY)

        self._ask(upload)

    def _remove(self, name: str) -> None:
        def delete() -> None:
            with suppress(exceptions.NotFound):
                self._blob(name).delete(**PERSISTENTLY)

        self._ask(delete)

    def _blob(self, name: str, **options: int) -> Any:
        return self.objects.blob(f"{self.prefix}/{name}", **options)

    def _ask(self, request: Callable[[], T]) -> T:
        """Makes a request, and turns its failure into an OSError."""
        try:
            return retry_if_damaged(request)
        except _FAILURES as error:
            raise OSError(errno.EIO, f"{self.url}: {error}") from error


def start_clock(bucket: Any, run_folder: str, **options: Any) -> None:
    """Sets the custom time on each of their files that has none. `run_folder` is a prefix in the bucket."""
    for folder in RESUMING:
        for blob in bucket.list_blobs(prefix=f"{run_folder}/{folder}/", **options):
            if not blob.custom_time:
                blob.custom_time = datetime.datetime.now(datetime.UTC)
                blob.patch(**options)
