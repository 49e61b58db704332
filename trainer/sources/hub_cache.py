"""Keeps the hub's large files in the environment's bucket, so that each crosses NAT once.

A file is put where the hub's client looks first. Of all pods that want it, the one that holds its lease
downloads it, and the others wait for the copy.
"""

import hashlib
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from google.api_core import exceptions
from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from trainer import variables
from trainer.location import BucketPath
from trainer.runs.folder import MODEL_WEIGHTS
from trainer.sources import scratch
from trainer.sources.locations import ModelSource
from trainer.storage import client
from trainer.storage.client import PERSISTENTLY, open_bucket, retry_if_damaged

AT_ONCE = 4  # files
RENEWAL_SECONDS = 10
EXPIRY_SECONDS = 60  # without a renewal, after which a lease's holder counts as gone
POLL_SECONDS = 2


def fetch(repository: str, commit: str, names: Sequence[str], kind: str = "model") -> None:
    """Puts these files of a repository into the hub's local cache. Without a bucket it does nothing."""
    if not (url := os.environ.get(variables.HUB_CACHE_URL)):
        return
    cache = BucketPath(url)
    bucket, prefix = open_bucket(cache.bucket), cache.name
    files = [_File(bucket, prefix, kind, repository, commit, each) for each in names]
    scratch().mkdir(parents=True, exist_ok=True)
    # One rank does it all. Each repository has its own lock, so that data never waits for weights.
    lock = FileLock(scratch() / f"{repo_folder_name(repo_id=repository, repo_type=kind)}.lock")
    with lock, ThreadPoolExecutor(AT_ONCE) as pool:
        while files := [
            file for file, done in zip(files, pool.map(_File.get, files), strict=True) if not done
        ]:
            time.sleep(POLL_SECONDS)


class _File:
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


def fetch_weights(source: ModelSource) -> None:
    if source.revision and os.environ.get(variables.HUB_CACHE_URL):
        fetch(source.path, source.revision, weight_names(source))


def weight_names(source: ModelSource) -> list[str]:
    """Returns the files of weights that transformers would download of a model on the hub."""
    exists = HfApi().file_exists
    for single in MODEL_WEIGHTS:
        if exists(source.path, single, revision=source.revision):
            return [single]
        if exists(source.path, f"{single}.index.json", revision=source.revision):
            index = Path(hf_hub_download(source.path, f"{single}.index.json", revision=source.revision))
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return []
