"""A record of each start of a run, in logs/start-N.json, kept by the node that leads it.

From these come the time and the restarts used up. A record that is still being rewritten is a live start.
"""

from __future__ import annotations

import os
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from trainer.errors import EXIT_FAILED
from trainer.launch.folder import RunFolder, read_json, write_json

BEAT_SECONDS = 10
SILENCE_SECONDS = 45  # after which a start that never recorded its end counts as dead


@dataclass
class Start:
    run: str
    attempt: int
    step: int
    """That of the newest checkpoint when it began."""
    began: float
    machine: str
    pid: int
    seconds: float = 0
    exit_code: int | None = None


def _machine() -> str:
    """Equal for two processes that can see each other's ids; empty if that can't be told."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(
            Path("/proc/self/ns/pid").readlink()
        )
    except OSError:
        return ""


def _running(pid: int) -> bool:
    try:
        return pid != os.getpid() and Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class Ledger:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._clock = time.monotonic()
        self._current: tuple[Path, Start] | None = None
        self._earlier: list[Start] = []

    def _files(self) -> list[Path]:
        return sorted(self.folder.logs.glob("start-*.json"))

    def starts(self) -> list[Start]:
        names = [field.name for field in fields(Start)]
        records = filter(None, map(read_json, self._files()))
        return [Start(**{name: record[name] for name in names}) for record in records]

    def unfinished(self) -> Start | None:
        """The last start, if it may still be running."""
        last = next(reversed(self.starts()), None)
        if last is None or last.exit_code is not None:
            return None
        return None if last.machine and last.machine == _machine() and not _running(last.pid) else last

    def begin(self) -> bool:
        """Record this start. False if another has just taken its number."""
        folder = self.folder
        self._earlier = [s for s in self.starts() if (s.run, s.attempt) == (folder.run, folder.attempt)]
        number = max((int(path.stem.removeprefix("start-")) for path in self._files()), default=0) + 1
        path = folder.logs / f"start-{number:05}.json"
        folder.logs.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        start = Start(folder.run, folder.attempt, folder.saved_step(), time.time(), _machine(), os.getpid())
        self._current = path, start
        self.beat()
        return True

    def beat(self, exit_code: int | None = None) -> None:
        if self._current:
            path, start = self._current
            start.seconds, start.exit_code = round(time.monotonic() - self._clock, 3), exit_code
            write_json(path, asdict(start))

    def hours(self) -> float:
        """Of this attempt, this start included."""
        return (sum(start.seconds for start in self._earlier) + time.monotonic() - self._clock) / 3600

    def failures(self, *, expect_progress: bool) -> int:
        """Earlier starts that failed, and those that were interrupted, again, without a new checkpoint."""
        steps = [start.step for start in self._earlier] + [self._current[1].step if self._current else 0]
        count, stalled_before = 0, False
        for start, next_step in zip(self._earlier, steps[1:], strict=True):
            stalled = expect_progress and next_step <= start.step
            count += start.exit_code == EXIT_FAILED or (stalled and stalled_before)
            stalled_before = stalled
        return count
