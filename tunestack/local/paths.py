"""Maps the storage that a pod would mount to folders on this machine."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import trainer
from stacks.config.run import Run
from trainer.errors import BadInput
from trainer.location import Location, RunModelPath
from trainer.runs.folder import DATASET, MODEL, RESULT_JSON, RunFolder, run_path
from trainer.runs.parents import ParentCandidates, began_with


@dataclass(frozen=True)
class WorkspaceMounts:
    """The folders of a workspace that stand in for a pod's storage. A bucket has none, and is downloaded."""

    root: Path

    def in_bucket(self, bucket: str, path: str) -> None:
        return None

    def on_nfs(self, path: str) -> str:
        return str(self.root / "nfs" / path)

    def model_of(self, run: str) -> str:
        return str(self.root / run_path(run) / MODEL)

    def path_of(self, location: str) -> Path | None:
        path = Location.parse(location).mounted(self)
        return Path(path) if path else None


def run_folder(run: Run) -> Path:
    return run.root / run_path(run.id)


def copied_code(run: Run, folder: Path) -> dict[str, str]:
    """Copies what a pod gets of the user's code, so that nothing else lies beside it. Returns its paths."""
    paths = {}
    for location, found in run.inputs.items():
        if found.is_code or location == run.experiment.requirements:
            for name, file in found.named.items():
                copy = folder / found.digest[:16] / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            paths[location] = str(folder / found.digest[:16] / found.path.name)
    return paths


def python_path(run: Run) -> str:
    """Returns the user's PYTHONPATH without the workspace, unless tunestack itself is found there."""
    entries = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    ours = Path(trainer.__file__).resolve().parents[1]
    return os.pathsep.join(str(path) for path in entries if path == ours or not path.is_relative_to(run.root))


def local_candidates(run: Run) -> ParentCandidates | None:
    """Returns the runs that `model: run://NAME` stands for, with their folders on this machine."""
    if not run.parent:
        return None
    folders = {each.id: str(run_folder(each)) for each in run.parent.runs}
    return ParentCandidates(str(run.experiment.model), folders, run.parent.criterion)


def local_paths(run: Run, folder: Path | None = None, *, to_train: bool = True) -> dict[str, str]:
    """Returns TUNESTACK_PATHS for this machine.

    `folder` is the run's, if it isn't in the usual place. A child's says which parent it began with.
    Reward models are needed only `to_train`.
    """
    paths = {location: found.path for location, found in run.inputs.items()}
    mounts, folder = WorkspaceMounts(run.root), folder or run_folder(run)
    for location in run.locations:
        if location in run.experiment.reward_models and not to_train:
            continue
        if location in run.experiment.generated_data:
            paths[location] = run.root / run_path(run.teacher(location)) / DATASET
        elif parent := run.reward_parents.get(location):
            paths[location] = Path(mounts.model_of(parent.runs[0].id))
        elif location == run.experiment.model and (candidates := local_candidates(run)):
            paths[location] = _parent_model(candidates, folder)
        elif location == run.experiment.model and run.experiment.parent_name:
            # A child that was rebuilt from its folder has no `parent`, only its record.
            paths[location] = Path(mounts.model_of(began_with(folder) or run.experiment.parent_name))
        elif path := mounts.path_of(location):
            paths[location] = path
    missing = [_missing(location, path) for location, path in paths.items() if not path.exists()]
    if missing:
        raise BadInput(*missing)
    return {location: str(path) for location, path in paths.items()}


def _parent_model(candidates: ParentCandidates, child: Path) -> Path:
    try:
        return candidates.model(child)
    except BadInput:
        for run, folder in candidates.folders.items():
            if not RunFolder(Path(folder)).finished:
                raise BadInput(_missing(f"run://{run}", Path(folder, RESULT_JSON))) from None
        raise


def _missing(location: str, path: Path) -> str:
    parsed = Location.parse(location)
    if not isinstance(parsed, RunModelPath):
        return f"{location} is read from {path} on this machine, which doesn't exist; copy the data there"
    fix = f"run `tunestack run {parsed.experiment}` first, or `tunestack fetch {parsed.path} --env ENV`"
    return f"{location} hasn't finished on this machine ({path} doesn't exist); {fix}"
