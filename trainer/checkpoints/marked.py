"""Writes and checks the folders that count only once a marker matches their files, such as the rows."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import activity
from trainer.distributed import ranks
from trainer.runs import schema
from trainer.runs.folder import MARKER, files_in, in_parallel, read_json, write_json
from trainer.storage.base import RunStorage

_ALWAYS_CHOSEN = {"recipe", "chosen", "chooses", "steps", "warmup_offset", "loading", "data_fingerprint"}


class DamagedFolder(Exception):
    """The error that a folder's marker is missing, or that a file doesn't match it."""


@dataclass(frozen=True)
class MarkedFolder:
    """A folder in a run's storage whose marker file lists its files' checksums: a checkpoint, or the rows."""

    storage: RunStorage
    name: str
    cache: Path
    """On local disk, and the same for all ranks of a node."""

    def add_files(self, source: Path) -> dict[str, Any]:
        """Uploads files from local disk, and returns their entries for the marker."""

        def add(name: str) -> dict[str, Any]:
            self.storage.put(f"{self.name}/{name}", source / name)
            return _entry(source / name)

        return in_parallel(add, sorted(files_in(source)))

    def complete(self, marker: dict[str, Any]) -> None:
        write_json(self.cache / MARKER, marker)
        self.storage.put(f"{self.name}/{MARKER}", self.cache / MARKER)

    def remove(self) -> None:
        self.storage.remove(f"{self.name}/{MARKER}")
        self.storage.remove_all(self.name)

    def checked(self) -> tuple[Path, dict[str, Any]]:
        """Returns its path on this node, and its marker. Every rank must call this; they share the work."""
        marker = ranks.on_first(self._marker)
        files = marker["files"]
        readers = ranks.on_this_node() if self.storage.downloads else ranks.world_size()
        own = sorted(files)[ranks.rank() % readers :: readers]
        found = ranks.on_each(lambda: in_parallel(lambda name: _entry(self._fetch(name)), own))
        if wrong := [name for entries in found for name in entries if entries[name] != files[name]]:
            for name in own if self.storage.downloads else ():  # to make room
                (self.cache / self.name / name).unlink(missing_ok=True)
            raise DamagedFolder(f"{wrong[0]} is missing or damaged")
        return self._path, marker

    def checked_alone(self) -> tuple[Path, dict[str, Any]]:
        """Does the same on this rank, without the others."""
        marker = self._marker()
        for name, entry in marker["files"].items():
            if _entry(self._fetch(name)) != entry:
                raise DamagedFolder(f"{name} is missing or damaged")
        return self._path, marker

    @property
    def _path(self) -> Path:
        return (self.cache if self.storage.downloads else self.storage.folder.path) / self.name

    def _marker(self) -> dict[str, Any]:
        marker = read_json(self._fetch(MARKER)) or {}
        if not (marker.get("files") and isinstance(marker["files"], dict)):
            raise DamagedFolder(f"it was not written to its end, or has lost its {MARKER}")
        return marker

    def _fetch(self, name: str) -> Path:
        return self.storage.fetch(f"{self.name}/{name}", self.cache)


def _entry(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    activity.pulse()
    with file.open("rb") as content:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(content, "sha256").hexdigest()}


class RowStore(MarkedFolder):
    """A run's stored rows, with what it chose at its first start. Every rank must call `fetch` and `put`."""

    def fetch(self) -> tuple[Path | None, dict[str, Any]]:
        """Returns the checked rows' folder on this node and the run's choices, if it has both."""
        if MARKER not in ranks.on_first(lambda: self.storage.names(self.name)):
            return None, {}
        try:
            folder, marker = self.checked()
            choices = marker.get("choices")
            if schema.misfit(choices, schema.DESCRIPTION) or not set(choices or ()) >= _ALWAYS_CHOSEN:
                raise DamagedFolder(f"the choices in {MARKER} are damaged")
        except DamagedFolder as damage:
            ranks.say(f"passing over the stored rows, and reading the data again: {damage}")
            return None, {}
        return folder, marker["choices"]

    def put(self, source: Path, choices: dict[str, Any]) -> None:
        ranks.on_first(self.remove)
        ranks.on_first(lambda: self.complete({"choices": choices, "files": self.add_files(source)}))
