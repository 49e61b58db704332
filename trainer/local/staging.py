"""Gives output a hidden folder beside its place, so that a failure leaves nothing half written."""

import fcntl
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainer.errors import BadInput, Problem
from trainer.runs.folder import storage_fault

PREFIX = ".unfinished-"
OWNER = "tunestack.lock"  # in such a folder: locked while its command lives, and written once it is locked


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yields a new folder within `folder`, and removes it afterwards, also when the process is terminated."""
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            cleanup.callback(signal.signal, signal.SIGTERM, earlier)
        try:
            for new in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
                new.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, new)
            remove_abandoned(folder)
            scratch = cleanup.enter_context(_locked_folder(folder))
        except OSError as error:
            message = f"can't be written to ({error.strerror}); choose another place"
            raise BadInput(Problem(message, file=str(folder))) from None
        try:
            yield scratch
        except Exception as error:
            if not storage_fault(error):
                raise
            raise SystemExit(f"error: {folder}: {error}; nothing was written") from None


def require_new(output: Path) -> None:
    if os.path.lexists(output):
        raise BadInput(Problem("exists already; remove it, or choose another --output", file=str(output)))


def remove_abandoned(folder: Path) -> None:
    """Removes the hidden folders of commands that were killed. The system has released their locks."""
    for owner in folder.glob(f"{PREFIX}*/{OWNER}"):
        with suppress(OSError), owner.open("r+") as file:  # It is in use, or someone else's to remove.
            if file.read() and not owner.parent.is_symlink():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(owner.with_name("files"), ignore_errors=True)
                file.close()  # NFS keeps a file that is still open
                shutil.rmtree(owner.parent)


@contextmanager
def _locked_folder(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=PREFIX, dir=folder) as hidden:
        files = Path(hidden, "files").absolute()
        with Path(hidden, OWNER).open("w") as owner:
            with suppress(OSError):  # Where there are no locks, it stays empty, and is never taken for dead.
                fcntl.flock(owner, fcntl.LOCK_EX)
                print(
                    "The next tunestack command removes this folder, if nothing locks it.",
                    file=owner,
                    flush=True,
                )
            files.mkdir()
            try:
                yield files
            finally:
                shutil.rmtree(files, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
