"""Runs processes that start and end together, and labels their output."""

import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

from trainer.errors import EXIT_INTERRUPTED
from trainer.launch.options import combined_exit_code, signal_when_orphaned
from tunestack.local.kubelet import PodProcess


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
