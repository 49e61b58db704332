"""Defines what a check finds, and runs checks in parallel within a time limit."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from stacks.cloud.errors import DISABLED, CloudError

Status = Literal["passed", "warning", "failed", "unknown"]


@dataclass(frozen=True)
class Finding:
    """The outcome of one of the doctor's checks, with its fix."""

    check: str
    status: Status
    message: str
    fix: str | None = None

    @property
    def words(self) -> str:
        return f"{self.message}; {self.fix}" if self.fix else self.message


Check = Callable[[], Iterable[Finding]]


def failed_if(stops_a_run: object) -> Status:
    return "failed" if stops_a_run else "warning"


def unknown(check: str, error: Exception) -> Finding:
    if isinstance(error, CloudError) and error.reason == DISABLED:
        return Finding(check, "unknown", f"the {str(error).split()[0]} API is off, so it can't be asked")
    reason = str(error) if isinstance(error, CloudError) else f"{type(error).__name__}: {error}"
    return Finding(check, "unknown", " ".join(reason.split()))


def gather(checks: Mapping[str, Check], deadline: float) -> list[Finding]:
    """Runs the checks until `time.monotonic()` reaches the deadline, and keeps partial findings."""
    found: dict[str, list[Finding]] = {name: [] for name in checks}

    def run(name: str) -> None:
        try:
            for finding in checks[name]():
                found[name].append(finding)
        except Exception as error:  # A check that can't be made must never stand in a deploy's way.
            found[name].append(unknown(name, error))

    # A socket's timeout covers neither a name look-up nor a trickle, and daemons don't hold up the exit.
    threads = {name: threading.Thread(target=run, args=[name], daemon=True) for name in checks}
    for thread in threads.values():
        thread.start()
    findings: list[Finding] = []
    for name, thread in threads.items():
        thread.join(max(0, deadline - time.monotonic()))
        late = [Finding(name, "unknown", "no answer came in time")] if thread.is_alive() else []
        findings += [*found[name], *late]
    return findings


def summary(findings: Iterable[Finding]) -> str:
    counts = Counter(finding.status for finding in findings)
    return ", ".join(f"{count} {status}" for status, count in counts.items())
