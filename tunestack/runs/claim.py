"""Reads a run folder on an environment's volume claim."""

import io
from dataclasses import dataclass
from pathlib import Path

from stacks.cloud.claim.session import Session


@dataclass(frozen=True)
class ClaimFiles:
    claim: Session
    prefix: str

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

    def download(self, name: str, target: Path, size: int = 0) -> bool:
        """Streams a file to `target`. Returns False if it has gone since it was listed."""
        with target.open("wb") as file:
            found = self.claim.read(self.prefix + name, file)
        if not found:
            target.unlink()
        return found
