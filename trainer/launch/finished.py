"""Checks that a finished run is still the answer: its model is intact, and its inputs are unchanged."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer import variables
from trainer.errors import BadInput, Problem
from trainer.launch import parent
from trainer.location import Location, names_a_run
from trainer.runs import fingerprints, integrity
from trainer.runs.folder import RESTORE, RESULT_JSON, RUN_JSON, RunFolder, read_json

Input = tuple[str, str, str]  # its key, its location and the fingerprint that the run recorded
Mounts = Callable[[str], Path | None]  # gives a location's path, unless it has to be downloaded


def require_current(folder: RunFolder, environ: Mapping[str, str]) -> None:
    """`environ` is a rank's, with the secrets that a download may need."""
    integrity.require_finished_intact(folder)
    require_same_inputs(folder, _inputs(folder.description()), variables.mounted, environ)


def require_same_inputs(
    folder: RunFolder, inputs: Iterable[Input], mounted: Mounts, environ: Mapping[str, str]
) -> None:
    problems = []
    for key, location, recorded in inputs:
        now = _fingerprint(key, location, mounted(location), environ)
        if now and now != recorded:
            message = (
                f"'{location}' has changed since {folder.run} was trained on it, and the result is kept; "
                "to train again, give the new content a name of its own, which makes a new run, or move "
                f"{folder.path} away"
            )
            problems.append(Problem(message, key))
    if problems:
        raise BadInput(*problems)


def require_result_not_lost(folder: RunFolder) -> None:
    """A start that was killed as it wrote the result is resumed. After one that succeeded, it is damage."""
    codes = [(read_json(path) or {}).get("exit_code") for path in folder.starts().values()]
    if codes[-1:] == [0] and (result := folder.path / RESULT_JSON).exists() and not folder.finished:
        fix = f"{RESTORE}; or remove it, to go on from the run's last checkpoint and replace its model"
        raise BadInput(Problem(f"is cut off, or holds no JSON object; {fix}", file=str(result)))


def require_parent_intact() -> None:
    """Refuses a damaged model of an earlier run, for a script. Our trainer checks its own."""
    parent.mount_chosen()
    model = variables.mounted(_model()) if names_a_run(_model()) else None
    if model and model.with_name(RUN_JSON).exists():
        integrity.require_model_intact(model, RunFolder(model.parent).description())


def _model() -> str:
    return str(json.loads(os.environ.get(variables.RECIPE, "{}")).get("model", ""))


def script_inputs(recipe: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Returns the `inputs` of a script's run.json: the remote data that the pod has mounted."""
    record: dict[str, dict[str, str]] = {}
    for key in "train", "eval":
        for location in recipe.get("data", {}).get(key, ()):
            path = variables.mounted(location) if Location.parse(location).can_change else None
            if path and path.exists():
                record.setdefault(f"data.{key}", {})[location] = fingerprints.of_data(path)
    return record


def _inputs(description: Mapping[str, Any]) -> Iterator[Input]:
    """Leaves out a model on the hub, which the run pinned, and a local one, which counts in its id."""
    model = _model()
    if weights := description.get(fingerprints.WEIGHTS, {}).get("model"):
        parent.mount_chosen()
        if Location.parse(model).is_remote and variables.mounted(model):
            yield "model", model, weights
    yield from recorded_inputs(description)


def recorded_inputs(description: Mapping[str, Any]) -> Iterator[Input]:
    for key, locations in description.get(fingerprints.INPUTS, {}).items():
        yield from ((key, location, recorded) for location, recorded in locations.items())


def _fingerprint(key: str, location: str, path: Path | None, environ: Mapping[str, str]) -> str | None:
    """Returns None for an input that is gone or out of reach, which leaves the result as true as it was."""
    if path:
        if not path.exists():
            return None
        is_model = key == "model" or names_a_run(location)
        return fingerprints.of_model(path) if is_model else fingerprints.of_data(path)
    command = [sys.executable, "-m", "trainer.sources", key, location]  # which has the clients
    done = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        print(f"warning: can't tell whether '{location}' has changed: {cause}", file=sys.stderr)
        return None
    return done.stdout.strip()
