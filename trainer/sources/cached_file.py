"""Gets one of the hub's files from the environment's bucket, or puts it there under a lease."""

import hashlib
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from google.api_core import exceptions
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from trainer.storage import client
from trainer.storage.client import PERSISTENTLY, retry_if_damaged

RENEWAL_SECONDS = 10
EXPIRY_SECONDS = 60  # without a renewal, after which a lease's holder counts as gone


class CachedFile:
    """One file of a commit: on the hub, in the bucket, and on this node."""

    def __init__(self, bucket: Any, prefix: str, kind: str, repository: str, commit: str, name: str) -> None:
        self.bucket, self.kind, self.repository = bucket, kind, repository
        self.commit, self.name = commit, name
        folder = repo_folder_name(repo_id=repository, repo_type=kind)
        self.local = Path(constants.HF_HUB_CACHE, folder, "snapshots", commit, name)
        self.copy = f"{prefix}/{folder}/{commit}/{name}"
        self.lease = f"{prefix}/leases/{hashlib.sha256(self.copy.encode()).hexdigest()[:32]}"
        self._seen = 0, 0.0  # another pod's lease: its generation, and since when it has had that

    def get(self) -> bool:
        """Returns False if another pod is downloading it."""
        if self.local.exists() or self._from_bucket():
            return True
        lease = self.bucket.get_blob(self.lease, **PERSISTENTLY)
        generation = lease.generation if lease else 0
        if generation != self._seen[0]:
            self._seen = generation, time.monotonic()
        if lease and time.monotonic() - self._seen[1] < EXPIRY_SECONDS:
            return False
        try:
            self._renew(if_generation_match=generation)
        except exceptions.PreconditionFailed:
            return False
        with self._holding():
            if not self._from_bucket():  # The last holder may have finished just now.
                self._from_hub()
        return True

    def _from_bucket(self) -> bool:
        if not (blob := self.bucket.get_blob(self.copy, **PERSISTENTLY)):
            return False
        self.local.parent.mkdir(parents=True, exist_ok=True)
        part = self.local.with_name(f".{self.local.name}.part")
        retry_if_damaged(lambda: client.download(blob, part, blob.size, **PERSISTENTLY))
        part.rename(self.local)
        return True

    def _from_hub(self) -> None:
        path = Path(hf_hub_download(self.repository, self.name, repo_type=self.kind, revision=self.commit))
        blob = self.bucket.blob(self.copy)
        if path.stat().st_size < client.LARGE_BYTES:
            retry_if_damaged(lambda: blob.upload_from_filename(path, checksum="crc32c", **PERSISTENTLY))
        else:
            retry_if_damaged(lambda: client.upload_in_slices(blob, path, **PERSISTENTLY))

    def _renew(self, **condition: int) -> None:
        self.bucket.blob(self.lease).upload_from_string(secrets.token_hex(), **condition, **PERSISTENTLY)

    @contextmanager
    def _holding(self) -> Iterator[None]:
        done = threading.Event()

        def renew() -> None:
            while not done.wait(RENEWAL_SECONDS):
                self._renew()

        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            with suppress(exceptions.NotFound):
                self.bucket.delete_blob(self.lease, **PERSISTENTLY)
