"""Downloads a model's weights in a process of its own, while the rank prepares its rows.

Nobody waits for that process, or hears of its errors. Loading asks for the same files under the same locks,
so it waits for those that are on their way, downloads any that are missing, and explains a refusal.
A thread would share Python's lock with the reading of the rows, and slow both.
"""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from trainer.runs.fingerprints import weight_files
from trainer.sources import hub_cache
from trainer.sources.locations import ModelSource


def start(source: ModelSource) -> None:
    """Returns at once. The download ends with this process at the latest."""
    if not source.revision or weight_files(partial(_cached, source)):
        return
    root = str(Path(__file__).absolute().parents[2])
    code = f"import sys; sys.path.insert(0, {root!r}); from {__name__} import main; main(*sys.argv[1:])"
    command = [sys.executable, "-c", code, source.path, source.revision]

    def download() -> None:
        silent = subprocess.DEVNULL
        with (
            suppress(OSError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=silent, stderr=silent) as child,
        ):
            child.wait()

    threading.Thread(target=download, daemon=True).start()


def _cached(source: ModelSource, name: str) -> Path | None:
    found = try_to_load_from_cache(source.path, name, revision=source.revision)
    return Path(found) if isinstance(found, str) else None


def main(repository: str, commit: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    names = hub_cache.weight_names(ModelSource(repository, commit))
    hub_cache.fetch(repository, commit, names)
    with ThreadPoolExecutor(hub_cache.AT_ONCE) as pool:  # without a bucket
        list(pool.map(partial(hf_hub_download, repository, revision=commit), names))


def _end_with_parent() -> None:
    os.read(0, 1)  # which returns once the pipe is closed
    try:
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):  # The hub's client would neither resume nor remove it.
                Path(file.path).unlink(missing_ok=True)
    finally:
        os._exit(0)
