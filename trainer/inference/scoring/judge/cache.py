"""Keeps a judge's verdicts, so that none is paid for twice."""

import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from trainer import activity
from trainer.inference.scoring.judge.prompts import Verdict
from trainer.runs.folder import in_parallel, parse_json, write_json
from trainer.runs.schema import number

FILE_VERDICTS, FILE_SECONDS = 1000, 30  # New verdicts wait for their file until either is reached.
FILES_AT_ONCE = 32


class VerdictCache:
    """The verdicts in a folder, by their requests' digests. Use it from one thread.

    Each file is written once, under a name of its own, so the folder may be a mounted bucket that all ranks
    share. Look-ups go to a temporary database on the local disk, so memory doesn't grow with the verdicts.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._unsaved, self._since = folder, dict[str, Verdict](), 0.0

    def get(self, digest: str) -> Verdict | None:
        found = self._index.execute(
            "SELECT value, reason FROM verdicts WHERE digest = ?", [digest]
        ).fetchone()
        return Verdict(found[0], found[1].decode()) if found else None

    def add(self, digest: str, verdict: Verdict) -> None:
        _insert(self._index, digest, *verdict)
        if not self._unsaved:
            self._since = time.monotonic()
        self._unsaved[digest] = verdict
        if len(self._unsaved) >= FILE_VERDICTS or time.monotonic() - self._since >= FILE_SECONDS:
            self.save()

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        if self.folder and unsaved:
            with suppress(OSError):  # They can be asked for again.
                write_json(self.folder / f"{secrets.token_hex(8)}.json", unsaved)

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = sqlite3.connect("", isolation_level=None)
        index.execute("PRAGMA journal_mode = OFF")
        index.execute("CREATE TABLE verdicts (digest TEXT PRIMARY KEY, value REAL, reason BLOB)")
        for digest, stored in self._stored():
            match stored:
                case [value, str(reason)] if number(value) is not None and 0 <= value <= 1:
                    _insert(index, digest, value, reason)
        return index

    def _stored(self) -> Iterator[tuple[str, Any]]:
        files = map(str, self.folder.glob("*.json") if self.folder else ())
        while some := list(islice(files, FILES_AT_ONCE)):
            activity.pulse()
            for content in in_parallel(_read, some).values():
                yield from content.items()


def _insert(index: sqlite3.Connection, digest: str, value: float, reason: str) -> None:
    row = digest, value, reason.encode(errors="replace")
    index.execute("INSERT OR IGNORE INTO verdicts VALUES (?, ?, ?)", row)


def _read(file: str) -> dict[str, Any]:
    """A file that was cut off, or that another rank is writing, holds nothing."""
    with suppress(OSError):
        return parse_json(Path(file).read_bytes()) or {}
    return {}
