"""Turns a location on the hub, in a bucket or on disk into local files."""

import os
from pathlib import Path

from trainer import variables


def scratch() -> Path:
    """Returns a folder on local disk, which the ranks of one node share."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunestack"
    return Path(os.environ.get(variables.SCRATCH) or cache)
