"""Serves a folder's files on standard input and output. Its text is run in the pod, by Python 3.10 or later.

A request is a line of JSON, and so is each part of the answer. A line `{"bytes": N}` comes before N bytes of
a file, in either direction. An answer ends with `{"result": ...}` or `{"error": ...}`.
"""

import hashlib
import json
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

CHUNK_BYTES = 2**20


def say(message: dict[str, Any], content: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + content)
    sys.stdout.buffer.flush()


def runs(path: Path, signs: list[str]) -> list[str]:
    """Returns the ids of the run folders that hold any of the files in `signs`."""
    return [
        f"{folder.parent.name}/{folder.name}"
        for folder in path.glob("*/*")
        if any(os.path.exists(folder / sign) for sign in signs)  # noqa: PTH110 (never raises)
    ]


def sizes(path: Path) -> dict[str, int]:
    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # A folder that can't be read isn't an empty one.
            raise error

    found = {}
    for folder, _, names in os.walk(path, onerror=refuse):
        for file in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):
                if file.is_file():
                    found[file.relative_to(path).as_posix()] = file.stat().st_size
    return found


def age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def read(path: Path, last: int | None = None, send: bool = True) -> str:
    """Returns the checksum. Without `send` the parts are empty, and only show that it is still at work."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - last) if last else 0)
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
            say({"bytes": len(chunk) if send else 0}, chunk if send else b"")
    return digest.hexdigest()


def write(path: Path, checksum: str) -> bool:
    """Receives a file, which gets its name only once it is whole."""
    digest, part, chunks = hashlib.sha256(), path.with_name(f".{secrets.token_hex(8)}.part"), _received()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        if digest.hexdigest() != checksum:
            raise OSError("it arrived damaged")
        part.replace(path)
    finally:
        with suppress(OSError):
            part.unlink()
        for _ in chunks:  # The sender listens only after its last part.
            pass
    return True


def remove(path: Path, folders: int) -> None:
    """Removes a file, and up to so many of the folders above it, as long as they are empty."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in list(path.parents)[:folders]:
            folder.rmdir()


def _received() -> Iterator[bytes]:
    while count := json.loads(sys.stdin.buffer.readline())["bytes"]:
        yield sys.stdin.buffer.read(count)


def main(root: str) -> None:
    verbs: dict[str, Any] = {verb.__name__: verb for verb in (runs, sizes, age, read, write, remove)}
    while line := sys.stdin.buffer.readline():
        verb, path, options = json.loads(line)
        try:
            say({"result": verbs[verb](Path(root, path), **options)})
        except FileNotFoundError:
            say({"result": None})
        except OSError as error:
            say({"error": f"{error.filename or Path(root, path)}: {error.strerror or error}"})


if __name__ == "__main__":
    main(sys.argv[1])
