"""Reads and writes a claim's files through `agent`. They stream in parts, and are checked on arrival."""

import hashlib
import io
import json
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from stacks.cloud.claim.agent import CHUNK_BYTES
from stacks.cloud.errors import CloudError
from trainer.runs.folder import ENDED_JSON, FIRST_START, RUN_JSON, RUNS, run_path


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ClaimSession:
    """A connection to the agent in a pod that mounts a volume claim.

    Threads may share it. Paths are relative to the claim.
    """

    def __init__(self, name: str, answers: io.BufferedIOBase, send: Callable[[bytes], object]) -> None:
        self.name, self._answers, self._send = name, answers, send
        self._turn = threading.Lock()
        self._in_step = True

    def runs(self) -> set[str]:
        return set(self._ask("runs", RUNS, signs=[RUN_JSON, ENDED_JSON, FIRST_START]))

    def sizes(self, folder: str) -> dict[str, int]:
        return dict(self._ask("sizes", folder))

    def age(self, path: str) -> float | None:
        return self._ask("age", path)  # type: ignore[no-any-return]

    def holds(self, path: str, local: Path) -> bool:
        """Tells whether the claim has the local file's content at this path. Only the checksum travels."""
        return bool(self._ask("read", path, send=False) == checksum(local))

    def read(self, path: str, into: BinaryIO, last: int | None = None) -> bool:
        """Copies a file, or its `last` bytes. Returns False if there is no such file."""
        digest = hashlib.sha256()

        def keep(chunk: bytes) -> None:
            digest.update(chunk)
            into.write(chunk)

        expected = self._ask("read", path, keep=keep, last=last)
        if expected not in (None, digest.hexdigest()):
            raise CloudError(f"{path} arrived damaged from the claim {self.name}; try again")
        return expected is not None

    def write(self, path: str, local: Path) -> None:
        with local.open("rb") as content:
            written = self._ask("write", path, content=content, checksum=checksum(local))
        if not written:
            raise CloudError(f"{path} was removed from the claim {self.name} as it was written; try again")

    def remove(self, path: str) -> None:
        """Removes a file if it is there, and the folders that this leaves empty."""
        self._ask("remove", path, folders=path.count("/"))

    def _ask(
        self,
        verb: str,
        path: str,
        *,
        content: BinaryIO | None = None,
        keep: Callable[[bytes], object] = len,
        **options: object,
    ) -> Any:
        with self._turn:
            if not self._in_step:  # The rest of an earlier answer would be taken for this one.
                raise self._lost()
            self._in_step = False
            self._say([verb, path, options])
            while content and (chunk := content.read(CHUNK_BYTES)):
                self._say({"bytes": len(chunk)}, chunk)
            if content:
                self._say({"bytes": 0})
            while "bytes" in (answer := self._hear()):
                keep(self._answers.read(answer["bytes"]))
            self._in_step = True
        if "error" in answer:
            use = "write to" if verb in ("write", "remove") else "read"
            raise CloudError(f"user 1000 can't {use} the claim {self.name}: {answer['error']}")
        return answer["result"]

    def _say(self, message: object, content: bytes = b"") -> None:
        self._send(json.dumps(message).encode() + b"\n" + content)

    def _hear(self) -> Any:
        line = self._answers.readline()
        if not line.endswith(b"\n"):
            raise self._lost()
        return json.loads(line)

    def _lost(self) -> CloudError:
        return CloudError(f"the transfer through the pod on the claim {self.name} broke off; try again")


@dataclass(frozen=True)
class ClaimFiles:
    """The files of one folder, such as a run's, on a volume claim."""

    claim: ClaimSession
    prefix: str

    @classmethod
    def of_run(cls, claim: ClaimSession, run: str) -> "ClaimFiles":
        return cls(claim, f"{run_path(run)}/")

    def __str__(self) -> str:
        return f"nfs://{self.prefix}"

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {folder + name: size for name, size in self.claim.sizes(self.prefix + folder).items()}

    def read(self, name: str, last: int | None = None) -> bytes:
        content = io.BytesIO()
        self.claim.read(self.prefix + name, content, last)
        return content.getvalue()

    def age(self, name: str) -> float | None:
        return self.claim.age(self.prefix + name)

    def holds(self, name: str, local: Path) -> bool:
        return self.claim.holds(self.prefix + name, local)

    def upload(self, name: str, local: Path) -> None:
        self.claim.write(self.prefix + name, local)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self.claim.remove(self.prefix + name)

    def download(self, name: str, target: Path, size: int = 0) -> bool:
        """Streams a file to `target`. Returns False if it has gone since it was listed."""
        with target.open("wb") as file:
            found = self.claim.read(self.prefix + name, file)
        if not found:
            target.unlink()
        return found
