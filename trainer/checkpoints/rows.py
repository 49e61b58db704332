"""Stores a run's prepared rows with what it chose at its first start, and fetches them for a later one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.checkpoints.marked import Damaged, MarkedFolder
from trainer.distributed import ranks
from trainer.runs import schema
from trainer.runs.folder import MARKER, ROWS
from trainer.storage.base import RunStorage

_ALWAYS_CHOSEN = {"recipe", "chosen", "chooses", "steps", "warmup_offset", "loading", "data_fingerprint"}


@dataclass(frozen=True)
class StoredRows:
    """Rows that have been checked, and can be read on this node."""

    folder: Path
    choices: dict[str, Any]


class RowStore:
    """The `rows/` of a run folder. Every rank must call its methods, but for `remove`."""

    def __init__(self, place: RunStorage, cache: Path) -> None:
        self._folder = MarkedFolder(place, ROWS, cache)

    def fetch(self) -> StoredRows | None:
        if MARKER not in ranks.on_first(lambda: self._folder.place.names(ROWS)):
            return None
        try:
            folder, marker = self._folder.checked()
            choices = marker.get("choices")
            if schema.misfit(choices, schema.DESCRIPTION) or not set(choices or ()) >= _ALWAYS_CHOSEN:
                raise Damaged(f"the choices in {MARKER} are damaged")
        except Damaged as damage:
            ranks.say(f"passing over the stored rows, and reading the data again: {damage}")
            return None
        return StoredRows(folder, marker["choices"])

    def put(self, source: Path, choices: dict[str, Any]) -> None:
        def put() -> None:
            self.remove()
            self._folder.complete({"choices": choices, "files": self._folder.add_files(source)})

        ranks.on_first(put)

    def remove(self) -> None:
        self._folder.remove()
