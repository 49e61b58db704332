"""Checks the locations that an experiment names, and hashes the local files among them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stacks.config.experiment import Experiment
from trainer.datasets.image_files import image_files
from trainer.errors import Problem, suggest
from trainer.location import Location
from trainer.spec.inputs import digest_of, named_files
from trainer.spec.recipe import CODE_KEYS

MOST_FILES = 200  # that travel one by one, each as a Terraform resource

_ROW_KEYS = "data.train", "data.eval", "data.prompts"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?", re.ASCII)


@dataclass(frozen=True)
class Input:
    """A file or folder of the workspace that an experiment names."""

    path: Path
    is_code: bool = False
    """Whether it is Python code, which brings the modules that it imports from its folder."""
    images: tuple[str, ...] = ()
    """The image files that its rows name. With any, all of it travels as one archive."""
    holds_rows: bool = False
    """Whether the trainer reads it as rows, and so can unpack it."""

    @cached_property
    def named(self) -> dict[str, Path]:
        """The file and its neighbours, or a folder's files that aren't hidden, by their paths in the pod."""
        return named_files(self.path, self.is_code, self.images)

    @property
    def files(self) -> list[Path]:
        return list(self.named.values())

    @property
    def is_packed(self) -> bool:
        """Whether it travels as one archive."""
        return bool(self.images) or (self.holds_rows and len(self.named) > MOST_FILES)

    @cached_property
    def digest(self) -> str:
        """The hash of the files' content."""
        return digest_of(self.path, self.named)


def local_inputs(experiment: Experiment, root: Path) -> dict[str, Input]:
    recipe = experiment.recipe if experiment.uses_trainer else None
    return {
        location: Input(
            root / location,
            key in CODE_KEYS,
            image_files(recipe, location, root / location) if recipe else (),
            recipe is not None and key in _ROW_KEYS,
        )
        for key, location in experiment.locations()
        if not Location.parse(location).is_remote and os.path.exists(root / location)  # noqa: PTH110 (never raises)
    }


def problems(experiment: Experiment, root: Path) -> Iterator[Problem]:
    inputs = local_inputs(experiment, root)
    for key, location in experiment.locations():
        if (parsed := Location.parse(location)).is_remote:
            message = parsed.problem(key)
        elif location in inputs:
            message = _local_problem(key, location, inputs[location])
        elif key == "model" and _HUB_ID.fullmatch(location):
            message = None
        else:
            path = root / location
            siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []  # noqa: PTH112, PTH208
            nearest = suggest(path.name, siblings)
            fix = nearest if nearest.endswith("?") else f"paths are relative to the workspace, {root}"
            message = f"'{location}' doesn't exist; {fix}"
        if message:
            yield Problem(message, key)


def _local_problem(key: str, location: str, found: Input) -> str | None:
    if key == "model" and not found.path.is_dir():
        return f"'{location}' is a file; name the folder that holds config.json and the weights"
    if key == "script" and not found.path.is_file():
        return f"'{location}' is a folder; name a Python file"
    if key == "requirements" and not found.path.is_file():
        return f"'{location}' is a folder; name a file that lists packages, as requirements.txt does"
    if not any(file.stat().st_size for file in found.files):
        return f"'{location}' is empty"
    if unreadable := [file for file in found.files if not os.access(file, os.R_OK)]:
        return f"'{unreadable[0]}' can't be read; check its permissions"
    return None
