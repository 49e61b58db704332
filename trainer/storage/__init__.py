"""Stores a run's large files in a folder, which may be on NFS, or in the bucket through Google's client."""

import os

from trainer import variables
from trainer.runs.folder import RunFolder
from trainer.storage.base import DiskStorage, RunStorage


def storage_for(folder: RunFolder) -> RunStorage:
    """Returns the folder's storage. A bucket's mount is slow and checks nothing, so it is bypassed."""
    if url := os.environ.get(variables.OUTPUT_URL):
        from trainer.storage.bucket import BucketStorage

        return BucketStorage(folder, url)
    return DiskStorage(folder)
