"""Turns pods into local processes, with their own commands, variables and folders, and runs them together."""

import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stacks.workloads.mounted_source import LAUNCHER
from trainer import variables
from trainer.errors import EXIT_INTERRUPTED
from trainer.launch.options import combined_exit_code, signal_when_orphaned
from tunestack.local.operators import HOSTFILE, LocalPod

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


@dataclass(frozen=True)
class PodProcess:
    """The command and the variables with which one pod runs as a local process."""

    name: str
    command: list[str]
    environ: dict[str, str]
    serves: bool
    working: Path
    """Its working directory, which starts empty as a pod's does."""


def expand(text: str, known: dict[str, str]) -> str:
    """Expands text as Kubernetes does: $(NAME) is an earlier variable's value, if any, and $$ is $."""
    return _REFERENCE.sub(lambda match: "$" if match[0] == "$$" else known.get(match[1], match[0]), text)


def process(
    pod: LocalPod, folder: Path, python: str, inherited: dict[str, str], local: dict[str, str]
) -> PodProcess:
    """Returns the pod's process. Its variables win over those `inherited`, and `local` wins over both."""
    container = pod.spec["containers"][0]
    environ: dict[str, str] = {}
    for entry in container["env"]:
        environ[entry["name"]] = expand(entry.get("value", ""), environ)
    command = [python, *(expand(word, environ) for word in container["command"][1:] + container["args"])]
    environ |= pod.injected | {variables.SCRATCH: str(folder / "scratch"), variables.POD_IP: pod.address}
    if pod.serves:  # In a shared /tmp, one of Open MPI's daemons removes the folder that another is making.
        environ["OMPI_MCA_orte_tmpdir_base"] = environ[variables.SCRATCH]
    environ.pop(variables.SECRETS, None)  # Here they come from the user's own variables.
    # A rehearsal leaves the bucket alone, has other hardware and no supervisor, is free, and tells nobody.
    for name in (
        variables.OUTPUT_URL,
        variables.COPY_URL,
        variables.HUB_CACHE_URL,
        variables.HARDWARE,
        variables.SUPERVISED,
        variables.USD_PER_HOUR,
        variables.NOTIFY,
    ):
        environ.pop(name, None)

    files = {}
    if LAUNCHER.mount in command:
        files = {f"launcher/{path}": text for path, text in LAUNCHER.files().items()}
        command[command.index(LAUNCHER.mount)] = str(folder / "launcher")
    if pod.hostfile:
        files["hostfile"] = pod.hostfile
        environ |= {
            name: str(folder / "hostfile") for name, value in pod.injected.items() if value == HOSTFILE
        }
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")
    (working := folder / "home").mkdir(parents=True, exist_ok=True)
    return PodProcess(
        pod.name, command, inherited | environ | local | {"PWD": str(working)}, pod.serves, working
    )


def run(processes: Sequence[PodProcess]) -> int:
    """Runs them until one fails or a signal comes. A second Ctrl-C doesn't wait for them to save."""
    # Each event is a process's index and its exit code; a signal has no index.
    events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
    handlers = {
        number: signal.signal(number, lambda *_: events.put((None, EXIT_INTERRUPTED)))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    children = [_start(process) for process in processes]
    stopped: set[int] = set()  # by us
    width = max(len(process.name) for process in processes)

    def follow(index: int) -> None:
        child, label = children[index], f"{processes[index].name:<{width}} | "
        assert child.stdout
        for line in child.stdout:
            sys.stderr.write(label + line.decode(errors="replace"))
        if (code := child.wait()) < 0 and index not in stopped:
            cause = ", most often for lack of memory" if code == -signal.SIGKILL else ""
            sys.stderr.write(
                f"error: the launcher of {processes[index].name} was killed by {signal.Signals(-code).name}"
                f"{cause}; the same command continues the run\n"
            )
        events.put((index, code))

    for index in range(len(children)):
        threading.Thread(target=follow, args=(index,), daemon=True).start()
    running, codes, signals = set(range(len(children))), [], 0
    while running:
        ended, code = events.get()
        deciding = {index for index in running if not processes[index].serves}
        if ended is None:
            signals += 1
            print("Stopping. Press Ctrl-C again to stop without saving.", file=sys.stderr)
        else:
            running.remove(ended)
            codes += [code] if deciding else []
        if signals > 1:
            stopped |= running
            for index in running:
                children[index].kill()
        elif signals or any(codes) or not deciding & running:
            # MPI's workers outlast their launcher, which needs them to stop the ranks.
            for index in deciding & running or running:
                stopped.add(index)
                children[index].terminate()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return combined_exit_code([EXIT_INTERRUPTED, *codes] if signals and any(codes) else codes)


def _start(process: PodProcess) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        process.command,
        env=process.environ,
        cwd=process.working,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that Ctrl-C reaches only us
        preexec_fn=lambda: signal_when_orphaned(signal.SIGTERM),
    )
