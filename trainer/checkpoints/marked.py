"""Writes and checks a folder of a run that counts only once it has a marker which its files match."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import activity
from trainer.distributed import ranks
from trainer.runs.folder import MARKER, read_json, write_json
from trainer.storage.base import RunStorage, files_in, in_parallel


class Damaged(Exception):
    """A folder's marker is missing, or a file doesn't match it."""


@dataclass(frozen=True)
class MarkedFolder:
    """A checkpoint, or the stored rows."""

    place: RunStorage
    name: str
    cache: Path
    """On local disk, and the same for all ranks of a node."""

    def add_files(self, source: Path) -> dict[str, Any]:
        """Uploads files from local disk, and returns their entries for the marker."""

        def add(name: str) -> dict[str, Any]:
            self.place.put(f"{self.name}/{name}", source / name)
            return _entry(source / name)

        return in_parallel(add, sorted(files_in(source)))

    def complete(self, marker: dict[str, Any]) -> None:
        write_json(self.cache / MARKER, marker)
        self.place.put(f"{self.name}/{MARKER}", self.cache / MARKER)

    def remove(self) -> None:
        self.place.remove(f"{self.name}/{MARKER}")
        self.place.remove_all(self.name)

    def checked(self) -> tuple[Path, dict[str, Any]]:
        """Returns its path on this node, and its marker. Every rank must call this; they share the work."""
        marker = ranks.on_first(lambda: read_json(self._fetch(MARKER)) or {})
        files = marker.get("files")
        if not (files and isinstance(files, dict)):
            raise Damaged(f"it was not written to its end, or has lost its {MARKER}")
        readers = ranks.on_this_node() if self.place.downloads else ranks.world_size()
        own = sorted(files)[ranks.rank() % readers :: readers]
        found = ranks.on_each(lambda: in_parallel(lambda name: _entry(self._fetch(name)), own))
        if wrong := [name for entries in found for name in entries if entries[name] != files[name]]:
            for name in own if self.place.downloads else ():  # to make room
                (self.cache / self.name / name).unlink(missing_ok=True)
            raise Damaged(f"{wrong[0]} is missing or damaged")
        return (self.cache if self.place.downloads else self.place.folder.path) / self.name, marker

    def _fetch(self, name: str) -> Path:
        return self.place.fetch(f"{self.name}/{name}", self.cache)


def _entry(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    activity.pulse()
    with file.open("rb") as content:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(content, "sha256").hexdigest()}
