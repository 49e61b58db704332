"""What only the launcher does with the run folder: ending an attempt, and keeping a script's files."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import variables
from trainer.run_folder import MARKER, RunFolder, read_json


@dataclass
class AttemptFolder(RunFolder):
    run: str = ""
    attempt: int = 1

    @classmethod
    def of_pod(cls, attempt: int) -> AttemptFolder:
        return cls(Path(os.environ[variables.OUTPUT]), os.environ[variables.RUN], attempt=attempt)

    @property
    def ended(self) -> dict[str, Any] | None:
        """Why this attempt ended for good, if it has."""
        record = read_json(self.path / "ended.json")
        return record if record and record.get("attempt") == self.attempt else None

    def end(self, reason: str, message: str) -> None:
        self.write("ended.json", {"attempt": self.attempt, "reason": reason, "message": message})

    def reopen(self) -> None:
        self.require_lead()
        (self.path / "ended.json").unlink(missing_ok=True)

    def saved_step(self) -> int:
        markers = self.path.glob(f"checkpoints/step-*/{MARKER}")
        steps = (marker.parent.name.removeprefix("step-") for marker in markers)
        return max((int(step) for step in steps if step.isdecimal()), default=0)

    def start_script(self, script: str, args: tuple[str, ...]) -> None:
        recipe = json.loads(os.environ.get(variables.RECIPE, "{}"))
        self.describe({"run": self.run, "script": script, "args": args, "recipe": recipe})

    def script_node(self, node: int) -> str:
        """The name of a file that says that the script has succeeded on one node."""
        return f"logs/done-{self.attempt}-node-{node}"

    def finish_script(self, node: int, nodes: int) -> None:
        """No node knows how the others fared, so the last one to succeed writes the result."""
        self.write(self.script_node(node), {})
        done = all((self.path / self.script_node(other)).exists() for other in range(nodes))
        if done and not self.finished:
            self.write("result.json", {"run": self.run})
