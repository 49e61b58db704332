"""Watches a pod's running ranks: relays their output, collects their exit codes, and stops them."""

import math
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

from trainer.errors import EXIT_FAILED, EXIT_INTERRUPTED
from trainer.launch import node, rank, ssh, starters
from trainer.launch.attempt import PodLog
from trainer.launch.options import SAVE_SECONDS, LauncherOptions, combined_exit_code

AFTER_FAILURE_SECONDS = 10  # for the other ranks to say what they saw
# How the lines begin with which the trainer's ranks leave. They agree on one, which is shown once.
CLOSING = (
    b"error: ",
    b"stopped ",
    b"the run stops",
    b"no time is left",
    b"no rank did",
    b"nothing was heard",
)


class RankProcesses:
    """A pod's running training processes, under the torchrun or mpirun that started them."""

    def __init__(self, options: LauncherOptions, log: PodLog) -> None:
        self._log = log
        self._hosts = starters.hosts(options)
        self._count = options.processes * (options.nodes if options.mpi else 1)
        self._codes: dict[int, int] = {}
        self._deadline = math.inf
        self._told_to_stop = False
        self.errors: list[str] = []
        """The last lines of the output that report bad input."""
        command, environ = starters.command(options)
        self._starter = node.spawn(command, env=environ, start_new_session=True, **node.CAPTURED)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._starter.stdout
        closing: set[bytes] = set()
        for line in self._starter.stdout:
            if report := rank.REPORT.search(line):
                number, code = int(report[1]), int(report[2])
                self._codes[number] = code
                line = line[: report.start()] + (b"\n" if report.start() else b"")
                if code == -signal.SIGKILL:
                    line += f"Rank {number} was killed, most often for lack of memory.\n".encode()
                elif combined_exit_code([code]) == EXIT_FAILED:
                    line += f"Rank {number} failed with exit code {code}.\n".encode()
            elif line.startswith(CLOSING) and line in closing:
                continue
            elif line.startswith(CLOSING):
                closing.add(line)
            if line.startswith(b"error: "):
                self.errors = [*self.errors[-9:], line[7:].decode(errors="replace").strip()]
            self._log.write(line)

    def stop(self) -> None:
        """Asks every rank to save and exit."""
        self._told_to_stop |= not any(self._codes.copy().values())
        self._stop_within(SAVE_SECONDS)

    def _stop_within(self, seconds: float) -> None:
        if self._deadline == math.inf:
            node.stop_file().touch()
            threading.Thread(target=ssh.stop, args=(self._hosts,), daemon=True).start()
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def poll(self) -> int | None:
        """Returns the pod's exit code, or None while it has none yet."""
        codes = list(self._codes.copy().values())
        if code := combined_exit_code(codes):
            saving = code == EXIT_INTERRUPTED or self._told_to_stop
            self._stop_within(SAVE_SECONDS if saving else AFTER_FAILURE_SECONDS)
        stopping = self._deadline < math.inf
        # torchrun would go on waiting for the other nodes, at its start or at its end.
        idle = stopping and (len(codes) == self._count or not (self._hosts or codes or node.busy()))
        if idle or time.monotonic() > self._deadline:
            self._end_starter()
        if self._starter.poll() is None:
            return None
        self._reader.join(5)
        codes = list(self._codes.copy().values())
        code = combined_exit_code([*codes, EXIT_FAILED] if len(codes) < self._count else codes)
        if code == EXIT_FAILED and not self._told_to_stop and self._hosts and (lost := ssh.lost(self._hosts)):
            self._log.say(f"the run stops, because a worker has gone: {', '.join(lost)}")
            return EXIT_INTERRUPTED
        return EXIT_INTERRUPTED if self._told_to_stop and code == EXIT_FAILED else code

    def _end_starter(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._starter.wait(1)
        with suppress(ProcessLookupError):
            os.killpg(self._starter.pid, signal.SIGKILL)
        self._starter.wait()
