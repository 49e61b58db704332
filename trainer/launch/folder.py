"""Records ended attempts, and a script's start and end, in the run folder."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from trainer import variables
from trainer.launch.finished import script_inputs
from trainer.runs import fingerprints, folder, integrity
from trainer.runs.ending import Ending, Reason, of_attempt
from trainer.runs.folder import RunFolder, read_json


@dataclass
class AttemptFolder(RunFolder):
    run: str = ""
    attempt: int = 1

    @classmethod
    def of_pod(cls, attempt: int) -> AttemptFolder:
        return cls(Path(os.environ[variables.OUTPUT]), os.environ[variables.RUN], attempt=attempt)

    @property
    def ended(self) -> Ending | None:
        """How this attempt has ended, if it has for good."""
        return of_attempt(Ending.parse(read_json(self.path / folder.ENDED_JSON)), self.attempt)

    def end(self, reason: Reason, message: str) -> None:
        self.write(folder.ENDED_JSON, asdict(Ending(self.attempt, reason, message)))

    def reopen(self) -> None:
        self.require_lead()
        (self.path / folder.ENDED_JSON).unlink(missing_ok=True)

    def saved_step(self) -> int:
        return max(folder.complete_steps(self.markers()), default=0)

    def start_script(self, script: str, args: tuple[str, ...]) -> None:
        recipe = json.loads(os.environ.get(variables.RECIPE, "{}"))
        described = {"run": self.run, "script": script, "args": args, "recipe": recipe}
        inputs = script_inputs(recipe)
        self.describe(described | ({fingerprints.INPUTS: inputs} if inputs else {}))

    def script_node(self, node: int) -> str:
        """Returns the name of the file that says that the script has succeeded on one node."""
        return folder.script_done_name(self.attempt, node)

    def finish_script(self, node: int, nodes: int) -> None:
        """Records this node's success. The last node to succeed writes the result."""
        self.write(self.script_node(node), {})
        done = all((self.path / self.script_node(other)).exists() for other in range(nodes))
        if done and (files := integrity.checksums(self.model)):
            self.add_to_description({integrity.MODEL_FILES: files})
        if done and not self.finished:
            self.write(folder.RESULT_JSON, {"run": self.run})
