"""Makes every Cloud Storage client of the project, with its retry policies, and moves files in slices."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from google.api_core import exceptions, retry
from google.cloud import storage
from google.cloud.storage import transfer_manager
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from trainer.internals import google_storage

T = TypeVar("T")

RETRY_SECONDS = 120.0  # in a run, for each request that gets 429, a 5xx or no answer
# For a command. Left alone, the client would try for two minutes before it said that the network is down.
PROMPTLY = {"timeout": (5, 30), "retry": DEFAULT_RETRY.with_delay(0.3).with_timeout(3)}
# For a deploy, which a passing fault shouldn't end.
PATIENTLY = {"timeout": (10, 120), "retry": DEFAULT_RETRY.with_delay(0.5).with_timeout(20)}
# For a run, which would lose its work since the last checkpoint.
PERSISTENTLY = {"timeout": 60, "retry": DEFAULT_RETRY.with_delay(0.25, 8).with_timeout(RETRY_SECONDS)}
LARGE_BYTES = 2**27
SLICE_BYTES = 2**24  # of an upload, each is held in memory, and sent again if it fails
MOST_SLICES = 10_000  # Google's limit for an upload
_THREADS = {"worker_type": transfer_manager.THREAD, "max_workers": 4}


def open_bucket(name: str, credentials: Any = None, endpoint: str = "") -> Any:
    """Returns a handle on a bucket, which need not exist. The credentials default to the machine's."""
    options = {"api_endpoint": endpoint} if endpoint else None
    return storage.Client(None, credentials, client_options=options).bucket(name)


def retry_if_damaged(transfer: Callable[[], T]) -> T:
    """Repeats a transfer that arrives damaged. The client itself repeats only a request that fails."""
    return retry.Retry(_damaged, initial=0.25, timeout=RETRY_SECONDS)(transfer)()


def _damaged(error: Exception) -> bool:
    refused = isinstance(error, exceptions.BadRequest | exceptions.Conflict)
    return isinstance(error, DataCorruption) or (refused and "crc32c" in str(error).lower())


def download(blob: Any, target: Path, size: int, **options: Any) -> None:
    """Downloads an object and checks its CRC32C. `options` are `retry` and `timeout`."""
    # Google decompresses an encoded object as it serves it, and then ignores ranges.
    if size < LARGE_BYTES or blob.content_encoding:
        blob.download_to_filename(str(target), checksum="crc32c", **options)
    else:
        transfer_manager.download_chunks_concurrently(blob, str(target), SLICE_BYTES, options, **_THREADS)


def upload(blob: Any, source: Path, **options: Any) -> None:
    """Uploads a file and checks its CRC32C. `options` are `retry` and `timeout`."""
    if source.stat().st_size < LARGE_BYTES:
        blob.upload_from_filename(str(source), checksum="crc32c", **options)
    else:
        upload_in_slices(blob, source, **options)


def remove_empty_folders(bucket: Any, removed: Iterable[str]) -> None:
    """Removes the folders above these objects, which a hierarchical namespace would go on listing."""
    folders = {str(up) for name in removed for up in PurePosixPath(name).parents} - {"."}
    for folder in sorted(folders, reverse=True):
        with suppress(exceptions.GoogleAPICallError):  # It holds something, or the bucket is flat.
            google_storage.delete_folder(bucket, f"{folder}/")


def upload_in_slices(blob: Any, source: Path, **options: Any) -> None:
    """Uploads a file in slices, each checked against its CRC32C. `options` are `retry` and `timeout`."""
    each = max(SLICE_BYTES, source.stat().st_size // MOST_SLICES + 1)
    transfer_manager.upload_chunks_concurrently(
        str(source), blob, chunk_size=each, checksum="crc32c", **_THREADS, **options
    )
