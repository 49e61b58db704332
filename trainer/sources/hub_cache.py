"""Keeps the hub's large files in the environment's bucket, so that each crosses NAT once.

A file is put where the hub's client looks first. Of all pods that want it, the one that holds its lease
downloads it, and the others wait for the copy.
"""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from trainer import variables
from trainer.location import BucketPath
from trainer.runs.folder import MODEL_WEIGHTS
from trainer.sources import scratch
from trainer.sources.locations import ModelSource

AT_ONCE = 4  # files
POLL_SECONDS = 2


def fetch(repository: str, commit: str, names: Sequence[str], kind: str = "model") -> None:
    """Puts these files of a repository into the hub's local cache. Without a bucket it does nothing."""
    if not (url := os.environ.get(variables.HUB_CACHE_URL)):
        return
    from trainer.sources.cached_file import CachedFile  # Only a run on GKE needs Google's client.
    from trainer.storage.client import open_bucket

    cache = BucketPath(url)
    bucket, prefix = open_bucket(cache.bucket), cache.name
    files = [CachedFile(bucket, prefix, kind, repository, commit, each) for each in names]
    scratch().mkdir(parents=True, exist_ok=True)
    # One rank does it all. Each repository has its own lock, so that data never waits for weights.
    lock = FileLock(scratch() / f"{repo_folder_name(repo_id=repository, repo_type=kind)}.lock")
    with lock, ThreadPoolExecutor(AT_ONCE) as pool:
        while files := [
            file for file, done in zip(files, pool.map(CachedFile.get, files), strict=True) if not done
        ]:
            time.sleep(POLL_SECONDS)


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
