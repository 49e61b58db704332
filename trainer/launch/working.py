"""Copies what a node's programs write to their working directory, which ends with the pod, to the run folder.

They still run there, and not in the run folder, since a mounted bucket can't append to a file or lock one.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer import variables
from trainer.runs.folder import WORKING, read_json, write_json

EVERY_SECONDS = 30

Stamps = dict[str, list[int]]  # each file's size and time of change, by its path in the directory


def _state_file() -> Path:
    return Path(os.environ[variables.SCRATCH], "working.json")


def note_what_is_there() -> None:
    """Call it as the pod starts. The files that the image has there are none of the run's."""
    write_json(_state_file(), {"path": str(Path.cwd()), "seen": _stamps(Path.cwd()), "copied": []})


@dataclass(frozen=True)
class WorkingDirectory:
    """The working directory that one node's ranks share, with its copy in the run folder."""

    path: Path
    copy: Path

    @classmethod
    def of_node(cls, node: int, nodes: int) -> WorkingDirectory:
        path = (read_json(_state_file()) or {})["path"]
        copy = Path(os.environ[variables.OUTPUT], WORKING).absolute()
        return cls(Path(path), copy / f"node-{node}" if nodes > 1 else copy)

    def keep_until(self, done: threading.Event) -> None:
        """Copies now and then, since a pod can be lost without notice."""
        while not done.wait(EVERY_SECONDS):
            with suppress(OSError):  # The last copy reports it.
                self.keep()

    def keep(self) -> None:
        """Copies the files that are new or have changed, and removes the copies of those that are gone."""
        with _state_file().with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state, now = read_json(_state_file()) or {}, _stamps(self.path)
            changed = [name for name, stamp in now.items() if stamp != state["seen"].get(name)]
            for name in changed:
                (self.copy / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # It has just been removed.
                    shutil.copyfile(self.path / name, self.copy / name)
            for name in set(state["copied"]) - now.keys():
                (self.copy / name).unlink(missing_ok=True)
            copied = sorted({*state["copied"], *changed} & now.keys())
            write_json(_state_file(), state | {"seen": now, "copied": copied})


def _stamps(root: Path) -> Stamps:
    """Leaves out mounts, and the hidden entries at the top: in a home, those hold caches and credentials."""
    own = {Path(os.environ[name]).resolve() for name in (variables.OUTPUT, variables.SCRATCH)}
    stamps: Stamps = {}
    if root == root.parent:  # A pod's user can't write to /.
        return stamps
    for parent, folders, names in os.walk(root):
        here = Path(parent)
        hidden = {name for name in (*folders, *names) if name.startswith(".")} if here == root else set()
        folders[:] = [
            name
            for name in folders
            if name not in {*hidden, "__pycache__"}
            and here / name not in own
            and not os.path.ismount(here / name)
        ]
        for file in (here / name for name in names if name not in hidden):
            with suppress(FileNotFoundError, PermissionError):
                if file.is_file():
                    found = file.stat()
                    stamps[file.relative_to(root).as_posix()] = [found.st_size, found.st_ctime_ns]
    return stamps
