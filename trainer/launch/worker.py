"""Keeps an sshd running in an MPI worker pod, through which mpirun starts the node's ranks."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

from trainer import variables
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED
from trainer.launch import node, notify, ssh
from trainer.launch.attempt import AttemptFolder
from trainer.launch.options import SAVE_SECONDS

# The launcher pod is created once all workers are ready, and it alone can end the workload properly.
# The supervisor needs no launcher to end one that has failed.
LINGER_SECONDS = 120


def _over(folder: AttemptFolder) -> bool:
    with suppress(OSError):  # a failing mount; the launcher will notice
        return folder.finished or bool(folder.ended)
    return False


def serve(folder: AttemptFolder, interrupted: threading.Event) -> int:
    """Serves until told to stop, or until the run is over, so that no operator's retries keep the GPUs."""
    ssh.client()  # Open MPI's daemon refuses to start unless it finds the launcher's ssh at the same path.
    sshd = node.spawn(ssh.server_command(), signal.SIGTERM)
    last_needed = time.monotonic()
    try:
        while not interrupted.wait(5):
            if sshd.poll() is not None:
                print(f"error: sshd has ended, with code {sshd.returncode}", file=sys.stderr)
                return EXIT_FAILED
            if node.busy() or not _over(folder):
                last_needed = time.monotonic()
            elif folder.finished:
                if time.monotonic() - last_needed > LINGER_SECONDS:
                    return 0
            elif variables.SUPERVISED in os.environ or time.monotonic() - last_needed > LINGER_SECONDS:
                print(f"error: {ending.message if (ending := folder.ended) else None}", file=sys.stderr)
                notify.if_over(folder, None, lambda line: print(line, file=sys.stderr), leads=False)
                return EXIT_BAD_INPUT
        node.stop_file().touch()
        deadline = time.monotonic() + SAVE_SECONDS
        if node.busy():
            while node.busy() and time.monotonic() < deadline:
                time.sleep(0.2)
            time.sleep(1)  # for the ranks' last lines to reach mpirun
        return EXIT_INTERRUPTED
    finally:
        sshd.terminate()
