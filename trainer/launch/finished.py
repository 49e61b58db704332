"""Checks that a finished run is still the answer: its model is intact, and its inputs are unchanged."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from trainer import variables
from trainer.errors import BadInput, Problem
from trainer.location import Location, names_a_run
from trainer.runs import fingerprints, integrity, parents
from trainer.runs.folder import (
    ANSWERS_JSONL,
    DATASET_JSONL,
    NO_OBJECT,
    RESTORE,
    RESULT_JSON,
    RUN_JSON,
    Description,
    RunFolder,
    read_json,
)


def require_current(folder: RunFolder, environ: Mapping[str, str]) -> None:
    """`environ` is a rank's, with the secrets that a download may need."""
    integrity.require_finished_intact(folder)
    integrity.require_same_inputs(folder, _inputs(folder.description()), variables.mounted, environ)


def require_result_not_lost(folder: RunFolder) -> None:
    """A start that was killed as it wrote the result is resumed. After one that succeeded, it is damage."""
    codes = [(read_json(path) or {}).get("exit_code") for path in folder.starts().values()]
    if codes[-1:] == [0] and (result := folder.path / RESULT_JSON).exists() and not folder.finished:
        fix = f"{RESTORE}; or remove it, to go on from the run's last checkpoint and replace its model"
        raise BadInput(Problem(f"{NO_OBJECT}; {fix}", file=str(result)))


def require_parent_intact() -> None:
    """Refuses a damaged model of an earlier run, for a script. Our trainer checks its own."""
    parents.mount_chosen()
    model = variables.mounted(_model()) if names_a_run(_model()) else None
    if model and model.with_name(RUN_JSON).exists():
        integrity.require_model_intact(model, RunFolder(model.parent).description())


def require_teachers_intact() -> None:
    """Refuses a `run://` among the data that isn't a finished run's answers, as that run wrote them."""
    data = _recipe().get("data", {})
    entries = [(key, entry) for key in ("train", "eval") for entry in data.get(key, ())]
    for key, entry in entries:
        location = entry["path"] if isinstance(entry, dict) else entry
        if not (names_a_run(location) and (dataset := variables.mounted(location))):
            continue
        teacher = RunFolder(dataset.parent)
        if not teacher.finished:
            raise BadInput(Problem(f"{location} hasn't finished; that run must finish first", f"data.{key}"))
        integrity.require_finished_intact(teacher)
        if not teacher.description().generates:
            message = f"{location} wrote no answers; name a run of task: generate"
            raise BadInput(Problem(message, f"data.{key}"))
        if not (dataset.parent / DATASET_JSONL).stat().st_size:
            message = f"{location} kept none of its answers; its {ANSWERS_JSONL} says why"
            raise BadInput(Problem(message, f"data.{key}"))


def _recipe() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(variables.RECIPE, "{}")))


def _model() -> str:
    return str(_recipe().get("model", ""))


def script_inputs(recipe: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Returns the `inputs` of a script's run.json: the remote data that the pod has mounted."""
    record: dict[str, dict[str, str]] = {}
    for key in "train", "eval":
        for location in recipe.get("data", {}).get(key, ()):
            path = variables.mounted(location) if Location.parse(location).can_change else None
            if path and path.exists():
                record.setdefault(f"data.{key}", {})[location] = fingerprints.of_data(path)
    return record


def _inputs(description: Description) -> Iterator[integrity.Input]:
    """Leaves out a model on the hub, which the run pinned, and a local one, which counts in its id."""
    model = _model()
    if weights := description.weights.get("model"):
        parents.mount_chosen()
        if Location.parse(model).is_remote and variables.mounted(model):
            yield "model", model, weights
    yield from description.inputs
