"""Keeps answers on disk as they come, so that an interrupted prediction continues where it stopped."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from trainer.errors import BadInput, Problem

OPENING = b'{"answers_for": '  # of the first line, which says what the answers depend on


class LoggedAnswer(NamedTuple):
    """A model's answer to one row."""

    text: str
    cut_off: bool
    """Whether it ran out of room."""


class AnswerLog:
    """An append-only file with a line of JSON for each row that has been answered, in the rows' order."""

    def __init__(self, path: Path, file: IO[bytes], inputs: Mapping[str, str]) -> None:
        self._path, self._file = path, file
        self.count = 0
        """Of the answers that it holds."""
        file.seek(0)
        first = file.readline()
        if not (first.startswith(OPENING) or OPENING.startswith(first)):
            raise self._refusal("is in the way, and holds no answers; move it")
        end = len(first)
        for line in file:
            if not _parsed(line):  # torn by a kill, or left unwritten by a power cut
                break
            self.count, end = self.count + 1, end + len(line)
        if self.count:
            self._require_same(first, inputs)
            file.truncate(end)
        else:
            file.truncate(0)
            self._append([OPENING + json.dumps(inputs).encode() + b"}\n"])

    @classmethod
    @contextmanager
    def open(cls, path: Path, inputs: Mapping[str, str]) -> Iterator["AnswerLog"]:
        """Continues the log, or begins it. One that is left without an answer is removed.

        `inputs` identifies all that the answers depend on, each under the words that say it has changed.
        """
        with path.open("a+b") as file:
            with suppress(OSError):  # Some file systems have no locks.
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    message = "is being written by another command; wait for that, or choose another output"
                    raise BadInput(Problem(message, file=str(path))) from None
            log = cls(path, file, inputs)
            try:
                yield log
            finally:
                if not log.count:
                    path.unlink(missing_ok=True)

    def __iter__(self) -> Iterator[LoggedAnswer]:
        with self._path.open("rb") as file:
            file.readline()
            yield from filter(None, map(_parsed, file))

    def extend(self, answers: list[LoggedAnswer]) -> None:
        self.count += len(answers)  # first, so that an interruption here can't get the file removed
        self._append(json.dumps(answer._asdict()).encode() + b"\n" for answer in answers)

    def _append(self, lines: Iterable[bytes]) -> None:
        self._file.write(b"".join(lines))
        self._file.flush()
        os.fsync(self._file.fileno())

    def _require_same(self, first: bytes, inputs: Mapping[str, str]) -> None:
        try:
            earlier = dict(json.loads(first)["answers_for"])
        except (ValueError, TypeError):
            raise self._refusal("is damaged; remove it to start again") from None
        if other := next((name for name in inputs if earlier.get(name) != inputs[name]), None):
            fix = "repeat the command that began it, or remove it to start again"
            raise self._refusal(f"holds answers that were made with {other}; {fix}")

    def _refusal(self, message: str) -> BadInput:
        return BadInput(Problem(f"{message}, or choose another output", file=str(self._path)))


def _parsed(line: bytes) -> LoggedAnswer | None:
    with suppress(ValueError, TypeError):
        return LoggedAnswer(**json.loads(line)) if line.endswith(b"\n") else None
    return None
