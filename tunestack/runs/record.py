"""Reads what a run folder says about its run. Any file may be missing, cut off, or written by a script."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trainer.launch.start_records import HEARTBEAT_TIMEOUT_SECONDS
from trainer.runs import folder
from trainer.runs.changes import number
from trainer.runs.folder import StartRecord, parse_json, require_known_format
from trainer.runs.verdict import judged_from
from tunestack.runs.files import Files

RECENT_BYTES = 2**15
LATEST_TIME = 2**37  # in Unix seconds; a date can't be much later
_START = TypeAdapter(StartRecord)


@dataclass
class Record:
    """A run folder's contents, each file read once. With no `files`, it is out of reach and says nothing."""

    files: Files | None
    _texts: dict[tuple[str, int | None], bytes] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def description(self) -> dict[str, Any]:
        found = self._object(folder.RUN_JSON)
        if found:
            require_known_format(found, str(self.files))
        return found or {}

    @cached_property
    def result(self) -> dict[str, Any] | None:
        return self._object(folder.RESULT_JSON)

    @cached_property
    def judged(self) -> dict[str, Any] | None:
        """The result with its verdict, which an earlier release's lacks."""
        return None if self.result is None else judged_from(self.result, self.read)

    @property
    def is_scripts(self) -> bool:
        """Whether a script or torchtune wrote the folder, and not our trainer."""
        return "script" in self.description

    @cached_property
    def ended(self) -> dict[str, Any] | None:
        return self._object(folder.ENDED_JSON)

    @cached_property
    def starts(self) -> list[StartRecord]:
        starts = []
        for name in sorted(self._logs):
            if name.startswith(folder.START_PREFIX):
                with suppress(ValidationError):
                    starts.append(_START.validate_json(self.read(name)))
        return [start for start in starts if 0 <= start.began <= start.began + start.seconds < LATEST_TIME]

    @cached_property
    def logs(self) -> dict[str, int]:
        """The size of each log file, by its name."""
        return {name: size for name, size in self._logs.items() if name.endswith(folder.LOG_SUFFIX)}

    @property
    def run(self) -> str | None:
        """The id of the run that the folder belongs to."""
        stated = (self._object(folder.RUN_JSON) or {}).get("run")
        return stated if stated and isinstance(stated, str) else next((s.run for s in self.starts), None)

    @property
    def alive(self) -> bool:
        """Whether the last start's launcher still has a heartbeat."""
        last = self.starts[-1] if self.starts else None
        if not last or last.exit_code is not None:
            return False
        return time.time() - last.began - last.seconds < HEARTBEAT_TIMEOUT_SECONDS

    @cached_property
    def metrics(self) -> list[dict[str, float]]:
        return _steps(self.read(folder.METRICS_JSONL))

    @cached_property
    def recent_metrics(self) -> list[dict[str, float]]:
        return _steps(self.read(folder.METRICS_JSONL, RECENT_BYTES))

    @cached_property
    def _logs(self) -> dict[str, int]:
        return self.files.sizes(f"{folder.LOGS}/") if self.files else {}

    def read(self, name: str, last: int | None = None) -> bytes:
        """Returns all of a file, or its `last` bytes; nothing if there is no such file."""
        if (name, last) not in self._texts:
            self._texts[name, last] = self.files.read(name, last) if self.files else b""
        return self._texts[name, last]

    def _object(self, name: str) -> dict[str, Any] | None:
        return parse_json(self.read(name))


def numbers(values: dict[str, Any] | None) -> dict[str, float]:
    return {k: v for k, v in (values or {}).items() if number(v) is not None}


def _steps(text: bytes) -> list[dict[str, float]]:
    lines = (numbers(parse_json(line)) for line in text.splitlines())
    return [line for line in lines if "step" in line]
