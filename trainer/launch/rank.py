"""Wraps one rank's program, as the process between it and torchrun or mpirun.

Both starters reduce a rank's exit code to "failed", and kill the other ranks before they can save. So this
process always exits 0, and reports the program's code to the launcher in a line of its output.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trainer import variables
from trainer.errors import EXIT_FAILED, EXIT_HALVE, EXIT_HALVE_ANSWERS, EXIT_INTERRUPTED, EXIT_RECOMPUTE
from trainer.launch import node, requirements
from trainer.launch.options import LauncherOptions
from trainer.launch.working import WorkingDirectory
from trainer.runs import parents
from trainer.runs.folder import storage_fault

REPORT = re.compile(rb"\x1etunestack rank (\d+) exit (-?\d+)\n")

# Each starter's names for the rank, and the rank within its node.
_RANKS = {
    "torchrun": ("RANK", "LOCAL_RANK"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "intel": ("PMI_RANK", "MPI_LOCALRANKID"),
    "direct": ("JAX_PROCESS_ID", "LOCAL_RANK"),
}
# The exit codes on which a rank starts again at once, and the variables that count them.
_RETRIED = {
    EXIT_HALVE: variables.HALVINGS,
    EXIT_RECOMPUTE: variables.RECOMPUTE,
    EXIT_HALVE_ANSWERS: variables.ANSWER_HALVINGS,
}
# With these set, accelerate and DeepSpeed would look for an MPI backend, which torch's wheels lack.
_MPI_VARIABLES = ("OMPI_", "PMI_", "PMIX_", "MPI_", "I_MPI_", "MV2_")


def command(master: str = "") -> list[str]:
    """Returns the command that starts this module on any node of the run; all have the same image."""
    return _calling("rank", master, os.environ.get(variables.START, "0"))


def _calling(module: str, *arguments: str) -> list[str]:
    """Returns the command that calls `main` in one of the launcher's modules, wherever the launcher is."""
    root = str(Path(__file__).absolute().parents[2])
    call = f"from trainer.launch.{module} import main; main(*{arguments!r})"
    code = f"import sys; sys.path.insert(0, {root!r}); {call}"
    return [sys.executable, "-c", code]


def environment(options: LauncherOptions, master: str, inherited: Mapping[str, str]) -> dict[str, str]:
    rank, local_rank = (inherited.get(name, "0") for name in _RANKS[options.via])
    environ = {"MASTER_ADDR": master or "127.0.0.1", "MASTER_PORT": "29500", **inherited}
    environ.update(
        RANK=rank,
        LOCAL_RANK=local_rank,
        WORLD_SIZE=str(options.nodes * options.processes),
        LOCAL_WORLD_SIZE=str(options.processes),
    )
    if folder := inherited.get(variables.SECRETS):
        for file in Path(folder).glob("[!.]*"):
            environ[file.name] = file.read_text(errors="surrogateescape").rstrip("\r\n")
    if not options.script:
        return {name: value for name, value in environ.items() if not name.startswith(_MPI_VARIABLES)}
    recipe = json.loads(inherited.get(variables.RECIPE, "{}"))
    data = recipe.get("data", {})
    named = {
        variables.MODEL: [recipe["model"]] if "model" in recipe else [],
        variables.DATA: data.get("train"),
        variables.EVAL_DATA: data.get("eval"),
    }
    return environ | {name: "\n".join(map(node.path_of, found)) for name, found in named.items() if found}


def main(master: str, start: str) -> None:
    options = LauncherOptions.parse(json.loads(os.environ[node.OPTIONS]))
    parents.mount_chosen()
    environ = environment(options, master, os.environ) | {variables.START: start}
    program = [node.path_of(options.script), *options.args] if options.script else ["-m", "trainer"]
    starter, busy = os.getppid(), node.busy_file()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: node.stop_file().touch())
    busy.touch()
    working = WorkingDirectory.of_node(int(environ["RANK"]) // options.processes, options.nodes)
    os.chdir(working.path)  # mpirun starts ranks in its own
    python, code, told = sys.executable, 0, False
    if needed := json.loads(environ.get(variables.RECIPE, "{}")).get("requirements"):
        code, told = _run(_calling("requirements", needed), environ, starter)
        python, environ = requirements.python(), requirements.activated(environ)
    program, done = [python, *program], threading.Event()
    if environ["LOCAL_RANK"] == "0":
        threading.Thread(target=working.keep_until, args=(done,), daemon=True).start()
    if not code:
        code, told = (EXIT_INTERRUPTED, told) if told else _run(program, environ, starter)
    while (counter := _RETRIED.get(code)) and not options.script:
        environ[counter] = str(int(environ.get(counter, 0)) + 1)
        code, told = (EXIT_INTERRUPTED, told) if told else _run(program, environ, starter)
    done.set()
    try:
        if os.getppid() == starter:  # or else the folder may be a later start's by now
            working.keep()
    except OSError as error:
        print(f"error: can't copy the working directory to {working.copy}: {error}", file=sys.stderr)
        code = code or (EXIT_INTERRUPTED if storage_fault(error) else EXIT_FAILED)
    busy.unlink(missing_ok=True)
    # A script that is told to stop may well exit 0, without being done.
    code = code or (EXIT_INTERRUPTED if told and options.script else 0)
    os.write(2, f"\x1etunestack rank {environ['RANK']} exit {code}\n".encode())


def _run(program: list[str], environ: dict[str, str], starter: int) -> tuple[int, bool]:
    """Runs the program, and returns its exit code and whether it was told to stop."""
    # Intel MPI talks to a script through a descriptor that it inherits.
    child = node.spawn(program, env=environ, close_fds=False)
    told = False
    while child.poll() is None:
        if os.getppid() != starter:
            child.kill()
        elif not told and node.stop_file().exists():
            child.terminate()
            told = True
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.2)
    return child.returncode, told
