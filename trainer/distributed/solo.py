"""Lets rank 0 do long work alone, while the others wait without a timeout and still heed a signal."""

import time
from collections.abc import Callable
from typing import TypeVar

from trainer.distributed import interruption, ranks

T = TypeVar("T")

MEETING_SECONDS = 1.0


def on_first_at_length(work: Callable[[Callable[[], None]], T]) -> T:
    """Does what `ranks.on_first` does, for work that may outlast a collective's timeout.

    The work gets a function to call often. It raises `Interrupted`, on all ranks, once any was signalled.
    """
    if ranks.rank():
        while not ranks.total(0):
            ranks.stop_if_asked()
        return ranks.on_first(lambda: work(lambda: None))
    met = time.monotonic()

    def meet() -> None:
        nonlocal met
        if time.monotonic() - met >= MEETING_SECONDS:
            ranks.total(0)
            ranks.stop_if_asked()
            met = time.monotonic()

    try:
        outcome: T | Exception = work(meet)
    except interruption.Interrupted:  # The others have raised it too, and wait for nothing.
        raise
    except Exception as error:
        outcome = error
    ranks.total(1)

    def share() -> T:
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return ranks.on_first(share)
