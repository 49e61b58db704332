"""A run folder in Cloud Storage. Each transfer is checked against its CRC32C."""

from __future__ import annotations

import errno
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import requests
from google.api_core import exceptions, retry
from google.auth.exceptions import GoogleAuthError
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from trainer.run_folder import RunFolder
from trainer.storage.place import Place

T = TypeVar("T")

RETRY_SECONDS = 120.0  # for each request that gets 429, a 5xx or no answer
CHUNK_BYTES = 32 * 2**20  # of a large file: held in memory, and sent again if it fails


class Bucket(Place):
    downloads = True

    def __init__(self, folder: RunFolder, url: str) -> None:
        super().__init__(folder)
        self.url = url
        name, _, self.prefix = url.removeprefix("gs://").partition("/")
        self.objects = self._ask(lambda: storage.Client(project=None).bucket(name))
        patient = DEFAULT_RETRY.with_delay(0.25, 8).with_timeout(RETRY_SECONDS)
        self.options = {"retry": patient, "timeout": 60}

    def names(self, prefix: str) -> list[str]:
        inside = f"{self.prefix}/{prefix}/"
        blobs = self._ask(lambda: list(self.objects.list_blobs(prefix=inside, **self.options)))
        # The mount makes an empty object for each folder.
        return [blob.name.removeprefix(inside) for blob in blobs if not blob.name.endswith("/")]

    def fetch(self, name: str, cache: Path) -> Path:
        target = cache / name
        target.parent.mkdir(parents=True, exist_ok=True)

        def download() -> None:
            try:
                self._blob(name).download_to_filename(str(target), checksum="crc32c", **self.options)
            except exceptions.NotFound:
                target.unlink(missing_ok=True)

        self._ask(download)
        return target

    def _put(self, name: str, content: BinaryIO, size: int) -> None:
        def upload() -> None:
            blob = self._blob(name, chunk_size=CHUNK_BYTES)
            blob.upload_from_file(content, rewind=True, size=size, checksum="crc32c", **self.options)

        self._ask(upload)

    def _remove(self, name: str) -> None:
        def delete() -> None:
            with suppress(exceptions.NotFound):
                self._blob(name).delete(**self.options)

        self._ask(delete)

    def _blob(self, name: str, **options: int) -> Any:
        return self.objects.blob(f"{self.prefix}/{name}", **options)

    def _ask(self, request: Callable[[], T]) -> T:
        """The client repeats a request that fails, but not a transfer that arrives damaged."""
        try:
            return retry.Retry(_damaged, initial=0.25, timeout=RETRY_SECONDS)(request)()
        except (exceptions.GoogleAPIError, GoogleAuthError, requests.RequestException) as error:
            raise OSError(errno.EIO, f"{self.url}: {error}") from error


def _damaged(error: Exception) -> bool:
    """The client finds out, or else the server does."""
    refused = (
        isinstance(error, exceptions.BadRequest | exceptions.Conflict) and "crc32c" in str(error).lower()
    )
    return refused or isinstance(error, DataCorruption)
