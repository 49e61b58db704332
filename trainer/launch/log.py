"""Shows a pod's output, and keeps it in the run folder's logs/."""

import sys
import threading
from contextlib import suppress
from pathlib import Path

from trainer.runs.folder import LOG_SUFFIX, log_stem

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
