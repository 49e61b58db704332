"""Defines what the launcher and whoever starts it agree on: its command line, times, port and exit code."""

from __future__ import annotations

import argparse
import ctypes
import signal
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED

GRACE_SECONDS = 120  # the pod's terminationGracePeriodSeconds
SPOT_SECONDS = 15  # what a pod gets of it when Google takes a Spot node back
SAVE_SECONDS = GRACE_SECONDS - 10  # what ranks get of it; the rest is for the logs
PEER_WAIT_SECONDS = 30 * 60  # a peer's node may have yet to be created, and to pull the image
RENDEZVOUS_SECONDS = 5 * 60  # for the ranks, once all of their pods have met
STARTERS = ("torchrun", "openmpi", "intel", "direct")
SSH_PORT = 2222  # of an MPI worker
SSH_KEYS_VARIABLE = "TUNESTACK_SSH_KEYS"  # the folder where the operator mounts id_rsa and authorized_keys
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class LauncherOptions:
    """The launcher's command-line options, which a manifest writes and a pod parses."""

    via: str
    nodes: int
    processes: int
    max_hours: float
    max_restarts: int
    attempt: int
    script: str | None = None
    args: tuple[str, ...] = ()
    worker: bool = False

    @property
    def mpi(self) -> bool:
        return self.via in ("openmpi", "intel")

    def arguments(self) -> list[str]:
        """Returns the command line that `parse` turns back into these options."""
        values = {name: value for name, value in asdict(self).items() if name not in ("args", "worker")}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
        return flags + (["--worker"] if self.worker else []) + [f"--arg={argument}" for argument in self.args]

    @classmethod
    def parse(cls, arguments: list[str]) -> LauncherOptions:
        parser = argparse.ArgumentParser("python -m trainer.launch", description="Start this pod's ranks.")
        parser.add_argument("--via", choices=STARTERS, default="torchrun", help="what starts the ranks")
        parser.add_argument("--nodes", type=int, default=1)
        parser.add_argument("--processes", type=int, default=1, help="ranks on each node")
        parser.add_argument("--max-hours", type=float, default=24.0, help="wall time, over all restarts")
        parser.add_argument("--max-restarts", type=int, default=3)
        parser.add_argument("--attempt", type=int, default=1)
        parser.add_argument("--script", help="a Python program to run in place of the trainer")
        parser.add_argument("--worker", action="store_true", help="wait for mpirun to start ranks over SSH")
        # The script's arguments are kept from argparse, which would read meaning into one such as `--`.
        args = tuple(item.removeprefix("--arg=") for item in arguments if item.startswith("--arg="))
        known = vars(parser.parse_args([item for item in arguments if not item.startswith("--arg=")]))
        return cls(**known, args=args)


def combined_exit_code(codes: Iterable[int]) -> int:
    """Reduces exit codes, in the order in which they came, to one: the first failure caused the rest."""
    failures = [code for code in codes if code]
    if not failures:
        return 0
    if EXIT_BAD_INPUT in failures:
        return EXIT_BAD_INPUT
    interrupted = (EXIT_INTERRUPTED, -signal.SIGTERM, -signal.SIGINT)
    return EXIT_INTERRUPTED if failures[0] in interrupted else EXIT_FAILED


def signal_when_orphaned(number: signal.Signals) -> None:
    """Has the calling process signalled when its parent dies. On a laptop nothing else would end it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
