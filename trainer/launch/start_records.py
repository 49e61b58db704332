"""Records each start of a run in logs/start-N.json, which the leading node rewrites as its heartbeat.

From these come the time and the restarts used up. A record that is still being rewritten is a live start.
"""

import os
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from trainer.errors import EXIT_FAILED
from trainer.launch.folder import AttemptFolder
from trainer.runs.folder import StartRecord, read_json, start_name

HEARTBEAT_SECONDS = 10


def _machine() -> str:
    """Returns an id shared by processes that can see each other's pids, or "" if that can't be told."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}{Path('/proc/self/ns/pid').readlink()}"
    return ""


def _running(pid: int) -> bool:
    try:
        return pid != os.getpid() and Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def _read(path: Path) -> StartRecord | None:
    return StartRecord.parse(read_json(path))


class StartRecorder:
    def __init__(self, folder: AttemptFolder) -> None:
        self.folder = folder
        self._clock = time.monotonic()
        self._current: StartRecord | None = None
        self._last_seen = 0
        self._earlier: list[StartRecord] = []

    def last_heartbeat(self) -> tuple[int, float] | None:
        """Returns the last start's number and age, unless it is over. An unreadable one may be mid-write."""
        starts = self.folder.starts()
        self._last_seen = max(starts, default=0)
        if not starts:
            return None
        last = _read(starts[self._last_seen])
        if last is None:
            return self._last_seen, 0
        dead = last.machine and last.machine == _machine() and not _running(last.pid)
        return None if dead or last.exit_code is not None else (self._last_seen, last.seconds)

    def begin(self) -> bool:
        """Records this start as the one after the last that was seen. Returns False if another was first."""
        folder, number = self.folder, self._last_seen + 1
        earlier = filter(None, map(_read, folder.starts().values()))
        self._earlier = [s for s in earlier if (s.run, s.attempt) == (folder.run, folder.attempt)]
        start = StartRecord(
            folder.run, folder.attempt, folder.saved_step(), time.time(), _machine(), os.getpid()
        )
        folder.logs.mkdir(parents=True, exist_ok=True)
        try:
            (folder.path / start_name(number)).touch(exist_ok=False)
        except FileExistsError:
            return False
        folder.start, self._current = number, start
        try:
            self.heartbeat()
        except OSError:  # an empty record would make the next start wait
            (folder.path / start_name(number)).unlink()
            raise
        return True

    def heartbeat(self, exit_code: int | None = None) -> None:
        if start := self._current:
            start.seconds, start.exit_code = round(time.monotonic() - self._clock, 3), exit_code
            self.folder.write(start_name(self.folder.start), asdict(start))

    def hours(self) -> float:
        """Returns the hours that this attempt has used, this start included."""
        return (sum(start.seconds for start in self._earlier) + time.monotonic() - self._clock) / 3600

    def failures(self, *, expect_progress: bool) -> int:
        """Counts earlier starts that failed, or were interrupted again without a new checkpoint."""
        steps = [start.step for start in self._earlier] + [self._current.step if self._current else 0]
        count, stalled_before = 0, False
        for start, next_step in zip(self._earlier, steps[1:], strict=True):
            stalled = expect_progress and next_step <= start.step
            count += start.exit_code == EXIT_FAILED or (stalled and stalled_before)
            stalled_before = stalled
        return count
