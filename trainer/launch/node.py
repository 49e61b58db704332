"""Sets up what the launcher and the ranks of one node share: variables, and a folder on local disk."""

import json
import os
import secrets
import shutil
import signal
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Any

from trainer import variables
from trainer.launch import working
from trainer.launch.options import LauncherOptions, signal_when_orphaned

OPTIONS = "TUNESTACK_LAUNCH"
DRIVER = Path("/usr/local/nvidia")  # where GKE mounts the GPU driver
CAPTURED: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}  # for `spawn`


def folder() -> Path:
    return Path(os.environ[variables.SCRATCH], "launch")


def stop_file() -> Path:
    """Returns the file whose existence sends each rank SIGTERM. mpirun would follow its own with SIGKILL."""
    return folder() / "stop"


def busy_file() -> Path:
    """Returns a new name for a file that says that one of the node's ranks is running."""
    return folder() / f"rank-{secrets.token_hex(4)}"


def busy() -> bool:
    return any(folder().glob("rank-*"))


def path_of(location: str) -> str:
    return str(variables.mounted(location) or location)


def prepare(options: LauncherOptions) -> None:
    """Sets the variables that the ranks inherit, and empties the node's folder."""
    shutil.rmtree(folder(), ignore_errors=True)
    folder().mkdir(mode=0o700, parents=True)
    working.note_what_is_there()
    environ = os.environ
    environ[OPTIONS] = json.dumps(options.arguments())
    environ.setdefault("PYTHONUNBUFFERED", "1")
    cpus = float(environ.get(variables.CPUS) or os.cpu_count() or 1)
    environ.setdefault("OMP_NUM_THREADS", str(max(1, int(cpus / options.processes))))
    if not os.access(environ.get("HOME", "/"), os.W_OK):  # an image that doesn't know our user
        environ["HOME"] = environ[variables.SCRATCH]
    if int(environ.get(variables.GPUS, 0)):
        for name, path in (("LD_LIBRARY_PATH", DRIVER / "lib64"), ("PATH", DRIVER / "bin")):
            environ[name] = os.pathsep.join(filter(None, (environ.get(name), str(path))))


def spawn(command: list[str], on_orphaned: signal.Signals = signal.SIGKILL, **options: Any) -> Popen[Any]:
    """Starts a child process, which gets a signal if this one dies. `options` are those of `Popen`."""
    return Popen(command, preexec_fn=lambda: signal_when_orphaned(on_orphaned), **options)
