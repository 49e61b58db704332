"""Chooses the run that a child starts from, its parent's only one or its best, and refuses a worse result."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainer import variables
from trainer.errors import BadInput, Problem
from trainer.location import names_a_run
from trainer.runs.ending import Ending
from trainer.runs.folder import ENDED_JSON, MODEL, PARENT_JSON, RESULT_JSON, RunFolder, read_json
from trainer.runs.ranking import ranked, value_of
from trainer.runs.record import RunRecord
from trainer.runs.verdict import worse


@dataclass(frozen=True)
class ParentCandidates:
    """The parent runs among which a child with `model: run://NAME` chooses the one to start from."""

    location: str
    folders: dict[str, str]
    """Each run's folder, by its id."""
    criterion: str | None
    """What a sweep is ranked by; None for a single run."""

    @classmethod
    def of_pod(cls) -> ParentCandidates | None:
        text = os.environ.get(variables.PARENT)
        return cls(**json.loads(text)) if text else None

    def encode(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    def choose(self, child: Path) -> str:
        """Returns the run that the child in this folder began with, or else the best one."""
        if (recorded := self._recorded(child)) is not None:
            return recorded
        results = {run: self._result(run) for run in self.folders}
        if not self.criterion:
            return next(iter(results))
        if lacking := [run for run, result in results.items() if value_of(result, self.criterion) is None]:
            raise _refusal(
                f"{self.location} is ranked by {self.criterion}, and the result of {', '.join(lacking)} has "
                "no value for it: the run finished before that score was added, or its scoring failed; "
                f"rank by what the results have, name one run as {self.location}/HASH, or on your own "
                "machine add the value with `tunestack score`"
            )
        if not (order := ranked(results, self.criterion)):
            raise _refusal(
                f"the runs of {self.location} were judged on different rows, so none is the best; give them "
                f"the same data.eval, or name one run as {self.location}/HASH"
            )
        return order[0]

    def model(self, child: Path) -> Path:
        return Path(self.folders[self.choose(child)], MODEL)

    def record(self, child: RunFolder) -> str:
        """Chooses, and writes the choice down, so that every later start keeps it."""
        run = self.choose(child.path)
        if self._recorded(child.path) is None:
            child.write(PARENT_JSON, {"run": run, "by": self.criterion, "among": list(self.folders)})
        return run

    def _recorded(self, child: Path) -> str | None:
        run = began_with(child)
        return run if run in self.folders else None

    def _result(self, run: str) -> dict[str, Any]:
        folder = Path(self.folders[run])
        if (result := read_json(folder / RESULT_JSON)) is None:
            ending = Ending.parse(read_json(folder / ENDED_JSON))
            what = f"ended without a result ({ending.message})" if ending else "hasn't finished"
            raise _refusal(f"its parent {run} {what}; that run must finish first")
        return result


def began_with(child: Path) -> str | None:
    """Returns the id of the run that the child in this folder has started from, if it has started."""
    run = (read_json(child / PARENT_JSON) or {}).get("run")
    return run if isinstance(run, str) else None


def require_no_worse(child: RunFolder) -> None:
    """Refuses a `run://` model or reward model that is worse than its start, unless the child has saved."""
    if variables.ACCEPT_WORSE in os.environ or child.markers():
        return
    recipe, candidates = json.loads(os.environ.get(variables.RECIPE, "{}")), ParentCandidates.of_pod()
    named = [("model", recipe.get("model", "")), *(("rewards", each) for each in recipe.get("rewards", ()))]
    for key, location in named:
        chosen = candidates.model(child.path) if candidates and key == "model" else None
        if not (names_a_run(location) and (model := chosen or variables.mounted(location))):
            continue
        folder = model.parent
        if RunFolder(folder).finished and (why := worse(RunRecord.at(folder).judged)):
            run, fix = f"{folder.parent.name}/{folder.name}", "improve it, or set accept_worse: true"
            raise BadInput(Problem(f"its parent {run} is {why}; {fix}", key))


def mount_chosen() -> None:
    """Adds the chosen run's model to this process's paths. All ranks read the same files, so they agree."""
    if candidates := ParentCandidates.of_pod():
        paths = json.loads(os.environ.get(variables.PATHS, "{}"))
        paths[candidates.location] = str(candidates.model(Path(os.environ[variables.OUTPUT])))
        os.environ[variables.PATHS] = json.dumps(paths)


def _refusal(message: str) -> BadInput:
    return BadInput(Problem(message, "model"))
