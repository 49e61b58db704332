"""Times the phases of one start of a run, and keeps the figures in the run folder."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from trainer.distributed import ranks
from trainer.runs.billed_time import BILLED_SECONDS, PHASES, STARTING, phases_name, seconds_by_phase, split_in
from trainer.runs.folder import RunFolder, StartRecord, Superseded, read_json, start_name

WRITE_SECONDS = 10  # so a start that is killed loses no more of its figures than its launcher does


class PhaseClock:
    """The stopwatch that gives each second of this start to starting, training, evaluating or saving."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._phase, self._since = folder, STARTING, time.monotonic()
        self._seconds = ranks.on_first(self._so_far)
        self._earlier = ranks.on_first(lambda: split_in(folder, without=folder.start).get(BILLED_SECONDS, {}))
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)

    def switch(self, phase: str) -> str:
        """Returns the phase that ends."""
        with self._lock:
            now, ended = time.monotonic(), self._phase
            self._seconds[ended] += now - self._since
            self._phase, self._since = phase, now
        return ended

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    @property
    def seconds(self) -> dict[str, float]:
        with self._lock:
            return self._seconds | {self._phase: self._seconds[self._phase] + time.monotonic() - self._since}

    @property
    def run_seconds(self) -> dict[str, float]:
        """With those of the run's earlier starts."""
        return {phase: seconds + self._earlier.get(phase, 0) for phase, seconds in self.seconds.items()}

    def start_recording(self) -> dict[str, Any]:
        """Returns the keys of run.json for all starts so far. Call it on the first rank."""
        self._write()
        self._writer.start()
        return split_in(self.folder)

    def stop_recording(self) -> None:
        """Writes the figures a last time, if this rank records them."""
        if self._writer.is_alive():
            self._stopped.set()
            self._writer.join(WRITE_SECONDS)  # a mount that hangs must not keep the rank

    def _so_far(self) -> dict[str, float]:
        """Ranks that ran out of memory are started again within one start, and go on counting."""
        folder = self.folder
        earlier = seconds_by_phase(read_json(folder.path / phases_name(folder.start)))
        seconds = earlier or dict.fromkeys(PHASES, 0.0)
        if start := StartRecord.parse(read_json(folder.path / start_name(folder.start))):
            uncounted = time.time() - start.began + (start.waited or 0) - sum(seconds.values())
        else:
            uncounted = time.time() - psutil.Process().create_time()
        return seconds | {STARTING: seconds[STARTING] + max(0, uncounted)}

    def _keep_writing(self) -> None:
        while not self._stopped.wait(WRITE_SECONDS):
            self._write()
        self._write()

    def _write(self) -> None:
        rounded = {phase: round(seconds, 3) for phase, seconds in self.seconds.items()}
        with suppress(OSError, Superseded):  # The run's own writes meet these too, and end it.
            self.folder.write(phases_name(self.folder.start), rounded)
