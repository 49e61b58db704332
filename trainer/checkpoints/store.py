"""The `checkpoints/` folder. A checkpoint counts once its marker is there and its files match it."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import ranks
from trainer.run_folder import copy_files, write_json

MARKER = "complete.json"


@dataclass(frozen=True)
class Store:
    path: Path

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first, complete or not."""
        names = (re.fullmatch(r"step-([1-9][0-9]*)", entry.name) for entry in self.path.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def newest(self) -> int:
        """The step of the newest sound checkpoint, or 0."""
        for step in self.steps():
            if not (damage := self._damage(step)):
                return step
            ranks.say(f"warning: passing over checkpoint step-{step}: {damage}")
        return 0

    def remove(self, step: int) -> None:
        if self.folder(step).exists():
            (self.folder(step) / MARKER).unlink(missing_ok=True)
            shutil.rmtree(self.folder(step))

    def add_files(self, step: int, source: Path) -> dict[str, Any]:
        """Copy one rank's files from local disk, and return their entries for the marker."""
        copy_files(source, self.folder(step))
        return {file.name: _entry(file) for file in source.iterdir()}

    def complete(self, step: int, files: dict[str, Any], keep: int) -> None:
        """Write the marker. Only then do others go: the old, the torn, and later ones passed over."""
        write_json(self.folder(step) / MARKER, {"step": step, "files": files})
        steps = self.steps()
        kept = [other for other in steps if other <= step and (self.folder(other) / MARKER).exists()][:keep]
        for other in set(steps) - set(kept):
            self.remove(other)

    def _damage(self, step: int) -> str:
        try:
            files = json.loads((self.folder(step) / MARKER).read_bytes())["files"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return "it was not written to its end"
        for name, entry in files.items():
            file = self.folder(step) / name
            if not file.exists() or _entry(file) != entry:
                return f"{name} is missing or damaged"
        return ""


def _entry(file: Path) -> dict[str, Any]:
    with file.open("rb") as content:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(content, "sha256").hexdigest()}
