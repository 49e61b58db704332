"""The launcher's view of the run folder: whose it is, and whether the run is over."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import variables
from trainer.errors import BadInput

_WRITTEN_BEFORE_RUN_JSON = {"logs", "ended.json", "torchtune"}


def read_json(path: Path) -> dict[str, Any] | None:
    """None if the file is missing, or was cut off while it was written."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    run: str
    attempt: int

    @classmethod
    def of_pod(cls, attempt: int) -> RunFolder:
        return cls(Path(os.environ[variables.OUTPUT]), os.environ[variables.RUN], attempt)

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def check(self) -> None:
        """Refuse a folder that isn't this run's, before anything is written to it."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"{self.path} is a file; choose a folder for the output")
        names = {entry.name for entry in self.path.glob("[!.]*")}
        record = read_json(self.path / "run.json")
        if record is None:
            if names - _WRITTEN_BEFORE_RUN_JSON and not (
                "run.json" in names and any(self.logs.glob("start-*"))
            ):
                raise BadInput(f"{self.path} holds something other than a run; choose an empty folder")
        elif not isinstance(record.get("format"), int):
            raise BadInput(f"{self.path} holds something other than a run; choose an empty folder")
        elif record["format"] > variables.FORMAT:
            raise BadInput(f"{self.path} was written by a newer tunestack; upgrade to open it")
        elif record.get("run") not in (None, self.run):
            raise BadInput(
                f"{self.path} holds the run {record['run']}, not {self.run}; choose another folder"
            )

    @property
    def finished(self) -> bool:
        return read_json(self.path / "result.json") is not None

    @property
    def ended(self) -> dict[str, Any] | None:
        """Why this attempt ended for good, if it has."""
        record = read_json(self.path / "ended.json")
        return record if record and record.get("attempt") == self.attempt else None

    def end(self, reason: str, message: str) -> None:
        write_json(self.path / "ended.json", {"attempt": self.attempt, "reason": reason, "message": message})

    def reopen(self) -> None:
        (self.path / "ended.json").unlink(missing_ok=True)

    def saved_step(self) -> int:
        steps = (path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*"))
        return max((int(step) for step in steps if step.isdigit()), default=0)

    def start_script(self, script: str, args: tuple[str, ...]) -> None:
        recipe = json.loads(os.environ.get(variables.RECIPE, "{}"))
        record = {
            "format": variables.FORMAT,
            "run": self.run,
            "script": script,
            "args": args,
            "recipe": recipe,
        }
        write_json(self.path / "run.json", record)

    def script_node(self, node: int) -> Path:
        """A file that says that the script has succeeded on one node."""
        return self.logs / f"done-{self.attempt}-node-{node}"

    def finish_script(self, node: int, nodes: int) -> None:
        """No node knows how the others fared, so the last one to succeed writes the result."""
        write_json(self.script_node(node), {})
        if all(self.script_node(other).exists() for other in range(nodes)) and not self.finished:
            write_json(self.path / "result.json", {"run": self.run})
