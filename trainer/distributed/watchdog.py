"""Ends all ranks when one has left, vanished or hangs, whatever their main threads are waiting for."""

import faulthandler
import json
import threading
import time
from contextlib import suppress

from trainer import activity
from trainer.distributed import interruption, ranks
from trainer.errors import EXIT_FAILED, EXIT_INTERRUPTED

TICK_SECONDS = 0.5
SILENCE_SECONDS = 60.0  # from another rank, while training
PATIENCE_SECONDS = 600.0  # the same while loading or exporting, when one call may hold Python's lock for long
STALL_SECONDS = 600.0  # in which no rank did any work, while training
STALL_FACTOR = 5  # or so many times the longest pause so far
FAREWELL_SECONDS = 3.0

training = threading.Event()
_retired = threading.Event()
_threads: list[threading.Thread] = []


def start() -> None:
    """Starts watching. Call it once the ranks have met."""
    interruption.agree = _agree
    watch = _Watchdog()
    _threads.extend(threading.Thread(target=task, daemon=True) for task in (watch.talk, watch.judge))
    for thread in _threads:
        thread.start()


def retire() -> None:
    """Stops watching. Call it once the ranks no longer need each other."""
    _retired.set()
    for thread in _threads:
        thread.join(FAREWELL_SECONDS)


class _Watchdog:
    """One rank's monitor of the next rank's heartbeat. Talking may block, so another thread judges."""

    def __init__(self) -> None:
        self.neighbour = (ranks.rank() + 1) % ranks.world_size()
        self.heard = self.worked = time.monotonic()
        self.longest_pause = 0.0

    def talk(self) -> None:
        store, beats, work = ranks.store(), 0, 0
        try:
            while not _retired.wait(TICK_SECONDS):
                if store.check(["ending"]):
                    interruption.leave(*json.loads(store.get("ending")))
                store.add(f"beats/{ranks.rank()}", 1)
                # A rank that waits for a judge is in no collective to learn of another's signal from.
                if store.add("signalled", interruption.requested.is_set()):
                    interruption.requested.set()
                own, now = activity.seen.is_set(), time.monotonic()
                activity.seen.clear()
                if beats != (beats := store.add(f"beats/{self.neighbour}", 0)):
                    self.heard = now
                if work != (work := store.add("work", own)) or not training.is_set():
                    self.longest_pause, self.worked = max(self.longest_pause, now - self.worked), now
        except RuntimeError:
            if not _retired.wait(FAREWELL_SECONDS):
                interruption.leave(EXIT_INTERRUPTED, "the run stops, because rank 0 has gone")

    def judge(self) -> None:
        while not _retired.wait(TICK_SECONDS):
            silent, idle = time.monotonic() - self.heard, time.monotonic() - self.worked
            limit = SILENCE_SECONDS if training.is_set() else PATIENCE_SECONDS
            if silent > limit and ranks.world_size() > 1:
                message = f"nothing was heard of rank {self.neighbour} for {silent:.0f} s, so the run stops"
                interruption.leave(EXIT_INTERRUPTED, message)
            if training.is_set() and idle > max(STALL_SECONDS, STALL_FACTOR * self.longest_pause):
                faulthandler.dump_traceback(2)
                time.sleep(2 * TICK_SECONDS)  # for the other ranks to show where they are
                interruption.leave(
                    EXIT_INTERRUPTED, f"no rank did any work for {idle:.0f} s, so the run stops"
                )


def _agree(code: int, message: str) -> tuple[int, str]:
    """Agrees on why the ranks exit. A crash isn't shared: the launcher blames the first rank to exit."""
    if code == EXIT_FAILED:
        return code, message
    first = [(code, message)]

    def tell() -> None:
        with suppress(RuntimeError):
            store = ranks.store()
            first[0] = tuple(json.loads(store.compare_set("ending", "", json.dumps(first[0]))))
            store.add("leaving", 1)
            while ranks.rank() == 0 and store.add("leaving", 0) < ranks.world_size():
                time.sleep(0.05)  # the store may go with this rank

    telling = threading.Thread(target=tell, daemon=True)
    telling.start()
    telling.join(min(FAREWELL_SECONDS, max(2 * TICK_SECONDS, interruption.seconds_left())))
    return first[0]
