"""The files of a run. The folder may be a mounted bucket, so each file is written whole, once through."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import BadInput, Problem
from trainer.variables import FORMAT


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


def copy_files(source: Path, target: Path) -> None:
    """Contents only: a bucket has no modes or times to set."""
    for file in filter(Path.is_file, source.rglob("*")):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").exists()

    def description(self) -> dict[str, Any]:
        """`run.json`; empty if no attempt has written it to its end."""
        file = self.path / "run.json"
        try:
            description: dict[str, Any] = json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        if not isinstance(description, dict) or description.get("format") != FORMAT:
            message = f"is not in format {FORMAT}; use the tunestack that wrote it, or another folder"
            raise BadInput(Problem(message, file=str(file)))
        return description

    def describe(self, description: Mapping[str, Any]) -> None:
        write_json(self.path / "run.json", {"format": FORMAT, **description})

    def write_metrics(self, lines: Iterable[Mapping[str, float]]) -> None:
        (self.path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def finish(self, result: Mapping[str, Any]) -> None:
        write_json(self.path / "result.json", result)
