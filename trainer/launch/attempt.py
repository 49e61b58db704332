"""Records an attempt in the run folder: each of its starts, its log, how it ended, and a script's run.

From the start records come the time and the restarts used up. One that is still being rewritten is live.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainer import variables
from trainer.errors import EXIT_FAILED
from trainer.launch.finished import script_inputs
from trainer.runs import billed_time, fingerprints, integrity
from trainer.runs.ending import Ending, Reason, of_attempt
from trainer.runs.folder import (
    ENDED_JSON,
    LOG_SUFFIX,
    LOGS,
    RESULT_JSON,
    RunFolder,
    StartRecord,
    complete_steps,
    log_stem,
    read_json,
    start_name,
)


@dataclass
class AttemptFolder(RunFolder):
    """A run's folder as the launcher of one attempt writes it: its ending, and a script's records."""

    run: str = ""
    attempt: int = 1

    @classmethod
    def of_pod(cls, attempt: int) -> AttemptFolder:
        return cls(Path(os.environ[variables.OUTPUT]), os.environ[variables.RUN], attempt=attempt)

    @property
    def ended(self) -> Ending | None:
        """How this attempt has ended, if it has for good."""
        return of_attempt(Ending.parse(read_json(self.path / ENDED_JSON)), self.attempt)

    def end(self, reason: Reason, message: str) -> None:
        self.write(ENDED_JSON, asdict(Ending(self.attempt, reason, message)))

    def reopen(self) -> None:
        self.require_lead()
        (self.path / ENDED_JSON).unlink(missing_ok=True)

    def saved_step(self) -> int:
        return max(complete_steps(self.markers()), default=0)

    def update_billed_time(self) -> None:
        """Adds the start that has ended. A finished run's is complete, and nothing would mend it if torn."""
        if not self.finished and self.description() and (keys := billed_time.split_in(self)):
            self.add_to_description(keys)

    def start_script(self, script: str, args: tuple[str, ...]) -> None:
        recipe = json.loads(os.environ.get(variables.RECIPE, "{}"))
        described = {"run": self.run, "script": script, "args": args, "recipe": recipe}
        inputs = script_inputs(recipe)
        self.describe(described | ({fingerprints.INPUTS: inputs} if inputs else {}))

    def script_node(self, node: int) -> str:
        """Returns the name of the file that says that the script has succeeded on one node."""
        return f"{LOGS}/done-{self.attempt}-node-{node}"

    def finish_script(self, node: int, nodes: int) -> None:
        """Records this node's success. The last node to succeed writes the result."""
        self.write(self.script_node(node), {})
        done = all((self.path / self.script_node(other)).exists() for other in range(nodes))
        if done and (files := integrity.checksums(self.model)):
            self.add_to_description({integrity.MODEL_FILES: files})
        if done and not self.finished:
            self.write(RESULT_JSON, {"run": self.run})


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
    """The writer of this start's record, which also totals the attempt's hours and failures."""

    def __init__(self, folder: AttemptFolder, nodes: int = 1) -> None:
        self.folder, self._nodes = folder, nodes
        self._launched = self._clock = time.monotonic()
        self._current: StartRecord | None = None
        self._last_seen = 0
        self._earlier: list[StartRecord] = []

    def start_clock(self) -> None:
        """Counts the hours from now on. The wait for peers is billed, but uses up none."""
        self._clock = time.monotonic()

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
        began, waited = time.time() - (time.monotonic() - self._clock), round(self._clock - self._launched, 3)
        start = StartRecord(
            folder.run, folder.attempt, folder.saved_step(), began, _machine(), os.getpid(), waited=waited
        )
        if price := os.environ.get(variables.USD_PER_HOUR):
            start.usd_per_hour = float(price)
        start.nodes, start.node = self._nodes, os.environ.get(variables.NODE_NAME, "")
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


PART_BYTES = 4 * 2**20


class PodLog:
    """A pod's log, saved in parts. A bucket has no cheap append, so each save writes one part whole."""

    def __init__(self, folder: Path, attempt: int, node: int) -> None:
        self._stem = folder / log_stem(attempt, node)
        self._part = 0
        self._text = bytearray()
        self._saved = 0
        self._lock = threading.Lock()

    def write(self, output: bytes) -> None:
        with self._lock:
            self._text += output
        with suppress(BrokenPipeError):
            sys.stderr.buffer.write(output)
            sys.stderr.buffer.flush()

    def say(self, message: str) -> None:
        self.write(f"{message}\n".encode())

    def save(self) -> None:
        """Writes the current part. If the mount is failing, the text waits for the next save."""
        with self._lock:
            text = bytes(self._text)
        if len(text) == self._saved:
            return
        with suppress(OSError):
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            Path(f"{self._stem}.{self._part:03}{LOG_SUFFIX}").write_bytes(text)
            self._saved = len(text)
            if len(text) >= PART_BYTES:
                with self._lock:
                    del self._text[: len(text)]
                self._part, self._saved = self._part + 1, 0
