"""A signal to stop only leaves a note, so that the ranks can stop together, between two steps."""

import signal
import threading

requested = threading.Event()


class Interrupted(Exception):
    """The run stopped early, and can be resumed."""


def listen() -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: requested.set())
