"""Handles SIGTERM: flags it so that the ranks can save together, and exits by a deadline.

Python runs signal handlers only between the main thread's bytecodes, and that thread may be deep in a
library. So a thread of our own hears the signals, and holds the rank to its deadline.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trainer import variables
from trainer.errors import EXIT_INTERRUPTED
from trainer.launch.options import GRACE_SECONDS
from trainer.runs.folder import ENDED_JSON

SIGNALS = signal.SIGTERM, signal.SIGINT
RESERVED_SHARE = 0.2  # of the notice: for the signal's way here, and for the launcher to write its log

requested = threading.Event()
worth_saving = threading.Event()
"""Until this is set, nothing would be lost, and a signal ends the rank at once."""
_deadline = math.inf
_leaving = threading.Lock()


class Interrupted(Exception):
    """The signal to stop, raised as an error on all ranks. The run can be resumed."""


agree: Callable[[int, str], tuple[int, str]] | None = None
"""Tells the other ranks why this one leaves, and returns the reason that came first."""


def listen(output: Path) -> None:
    heard, tell = os.pipe()
    os.set_blocking(tell, False)
    signal.set_wakeup_fd(tell)
    for number in SIGNALS:  # in case a library takes the wake-up for itself
        signal.signal(number, lambda number, _: os.write(tell, bytes([number])))
    os.register_at_fork(after_in_child=_stop_listening)
    threading.Thread(target=_keep_deadline, args=(heard, output), daemon=True).start()


def seconds_left() -> float:
    return _deadline - time.monotonic()


def leave(code: int, message: str) -> NoReturn:
    """Exits at once, from any thread. A proper exit would wait for collectives that may never end."""
    _leaving.acquire()
    try:
        code, message = agree(code, message) if agree else (code, message)
        with suppress(OSError):
            sys.stdout.flush()
            os.write(2, f"{message}\n".encode(errors="replace"))
    finally:
        os._exit(code)


def _stop_listening() -> None:
    """A signal to a library's worker process is not meant for the run."""
    signal.set_wakeup_fd(-1)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _keep_deadline(heard: int, output: Path) -> None:
    global _deadline
    while os.read(heard, 1)[0] not in SIGNALS:
        pass
    if not worth_saving.is_set():
        leave(EXIT_INTERRUPTED, "stopped before training began")
    signalled, share = time.monotonic(), 1 - RESERVED_SHARE
    _deadline = signalled + share * float(os.environ.get(variables.NOTICE, GRACE_SECONDS))

    def request() -> None:
        """`tunestack stop` and max_hours write ended.json first, and don't take the node away."""
        global _deadline
        with suppress(OSError):
            if (output / ENDED_JSON).exists():
                _deadline = signalled + share * GRACE_SECONDS
        requested.set()

    threading.Thread(target=request, daemon=True).start()  # the mount may hang
    while (left := seconds_left()) > 0:
        time.sleep(left)
    leave(EXIT_INTERRUPTED, "no time is left to stop in; the run resumes from its last complete checkpoint")
