"""Stores the answers of `task: generate` as they come, in checkpoints that each hold a range of rows."""

import errno
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer.checkpoints.marked import DamagedFolder, MarkedFolder
from trainer.distributed import ranks
from trainer.runs import schema
from trainer.runs.folder import (
    ANSWERS_JSONL,
    CHECKPOINTS,
    DATASET_JSONL,
    checkpoint_name,
    complete_steps,
)
from trainer.storage.base import RunStorage

FILES = ANSWERS_JSONL, DATASET_JSONL
_MARKER = {"first": int, "step": int, "counts": {str: int}, "tokens": int, "seconds": (int, float)}


@dataclass
class AnswerPart:
    """Consecutive rows that have been answered, with what that took."""

    first: int
    step: int
    """The number of the row after its last."""
    counts: dict[str, int] = field(default_factory=dict)
    """Its rows, by what became of their answers."""
    tokens: int = 0
    seconds: float = 0


class AnswerStore:
    """The parts that a run has saved, and the one that it is writing. Only the first rank has one."""

    def __init__(self, storage: RunStorage, scratch: Path) -> None:
        self._storage, self._scratch = storage, scratch
        self.parts: list[AnswerPart] = []
        """The intact ones, in the rows' order."""
        self.description: dict[str, Any] = {}
        """The run.json that they were answered under. Each marker has it, since that file can be torn."""
        self._open: AnswerPart | None = None
        names = (f"{CHECKPOINTS}/{name}" for name in storage.names(CHECKPOINTS))
        for step in sorted(complete_steps(names)):
            try:
                self._take_up(step)
            except DamagedFolder as damage:
                ranks.say(f"answering the rows of checkpoint step-{step} again: {damage}")
                self._folder(step).remove()

    def _take_up(self, step: int) -> None:
        _, marker = self._folder(step).checked_alone()
        described, end = marker.get("description"), self.parts[-1].step if self.parts else 0
        if schema.misfit(marker, _MARKER) or not (marker.keys() >= _MARKER.keys() and described):
            raise DamagedFolder("its marker is damaged")
        if (
            schema.misfit(described, schema.DESCRIPTION)
            or not end <= marker["first"] < marker["step"] == step
        ):
            raise DamagedFolder("its marker is damaged")
        self.parts.append(AnswerPart(**{key: marker[key] for key in _MARKER}))
        self.description = dict(described or {})
        shutil.rmtree(self._scratch / "fetched", ignore_errors=True)

    @property
    def counts(self) -> Counter[str]:
        """Of all rows so far, saved or not."""
        return sum((Counter(part.counts) for part in [*self.parts, *filter(None, [self._open])]), Counter())

    def missing(self, rows: int) -> list[range]:
        starts, stops = [0, *(part.step for part in self.parts)], [*(part.first for part in self.parts), rows]
        return [gap for gap in map(range, starts, stops) if gap]

    def add(self, batch: AnswerPart, lines: dict[str, list[str]]) -> None:
        """Takes the rows that follow those since the last `save`, with their lines for each of `FILES`."""
        for name in FILES:
            (file := self._scratch / "open" / name).parent.mkdir(parents=True, exist_ok=True)
            with file.open("a", encoding="utf-8") as text:
                text.writelines(f"{line}\n" for line in lines[name])
        part = self._open = self._open or AnswerPart(batch.first, batch.first)
        part.step, part.counts = batch.step, dict(Counter(part.counts) + Counter(batch.counts))
        part.tokens, part.seconds = part.tokens + batch.tokens, round(part.seconds + batch.seconds, 3)

    def save(self) -> None:
        if not (part := self._open):
            return
        folder = self._folder(part.step)
        files = folder.add_files(self._scratch / "open")
        folder.complete({**asdict(part), "files": files, "description": self.description})
        shutil.rmtree(self._scratch / "open")
        self.parts, self._open = sorted([*self.parts, part], key=lambda each: each.step), None

    def metrics(self) -> Iterator[dict[str, float]]:
        """Yields the lines of metrics.jsonl, in which a step is a row."""
        done = 0
        for part in self.parts:
            done += (rows := part.step - part.first)
            yield {"step": done, "answered": rows, "tokens": part.tokens, "seconds": part.seconds}

    def joined(self) -> Path:
        """Returns a folder on local disk that has each of `FILES` whole."""
        (target := self._scratch / "joined").joinpath(DATASET_JSONL).parent.mkdir(parents=True)
        for part in self.parts:
            try:
                folder, _ = self._folder(part.step).checked_alone()
            except DamagedFolder as damage:  # The next start answers its rows again.
                raise OSError(errno.EIO, f"checkpoint step-{part.step}: {damage}") from None
            for name in FILES:
                with (folder / name).open("rb") as source, (target / name).open("ab") as whole:
                    shutil.copyfileobj(source, whole)
            shutil.rmtree(self._scratch / "fetched", ignore_errors=True)
        return target

    def remove(self) -> None:
        self._storage.remove_all(CHECKPOINTS)

    def _folder(self, step: int) -> MarkedFolder:
        return MarkedFolder(self._storage, checkpoint_name(step), self._scratch / "fetched")
