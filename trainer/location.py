"""Defines a location: where a model, data or code is, as an experiment writes it.

A new scheme is one subclass of `Location`. The launcher uses this too, so it needs only Python 3.10.
"""

from __future__ import annotations

import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from trainer.errors import BadInput, Problem

MODEL_KEYS = "model", "rewards"
_DATA_KEYS = "data.train", "data.eval"


class Mounts(Protocol):
    """An interface that gives the path, in a pod or locally, of a bucket, the share or a run's model."""

    def in_bucket(self, bucket: str, path: str) -> str | None: ...

    def on_nfs(self, path: str) -> str: ...

    def model_of(self, run: str) -> str: ...


@dataclass(frozen=True)
class Location:
    """A place that an experiment names. This base class stands for a scheme that we don't know."""

    text: str

    scheme: ClassVar[str | None] = None
    form: ClassVar[str] = ""
    """How it is written, for messages."""
    pattern: ClassVar[str] = ""
    """What may follow the scheme."""
    keys: ClassVar[tuple[str, ...] | None] = None
    """The experiment's keys that take it, unless all do."""
    downloader: ClassVar[str | None] = None
    """As `MODULE:FUNCTION`, what `download` calls with the location and the key."""
    is_remote: ClassVar[bool] = True
    """Whether it is outside the workspace, so that a run's id counts it by name and not by content."""
    can_change: ClassVar[bool] = True
    """Whether its content can change under one id, so that a run has to record a fingerprint."""
    is_public: ClassVar[bool] = False
    """Whether a published model card may name it."""

    @staticmethod
    def parse(text: str) -> Location:
        scheme, has_scheme, _ = text.partition("://")
        return _SCHEMES.get(scheme if has_scheme else "", Location)(text)

    def __init_subclass__(cls) -> None:
        _SCHEMES[str(cls.scheme)] = cls

    def __str__(self) -> str:
        return self.text

    @property
    def path(self) -> str:
        """What follows the scheme."""
        return self.text.partition("://")[2]

    @property
    def hub_model(self) -> tuple[str, str | None] | None:
        """The id and the revision of the hub's model that it can stand for."""
        return None

    def problem(self, key: str) -> str | None:
        """Returns why that key of an experiment can't name this remote location."""
        kinds = [kind for kind in _SCHEMES.values() if kind.is_remote and key in (kind.keys or (key,))]
        if type(self) not in kinds:
            plain = "a hub id, a folder" if key == "model" else "a path in the workspace"
            schemes = ", ".join(f"{kind.scheme}://" for kind in kinds)
            return f"can't be {self.text.partition('://')[0]}://; use {plain} or {schemes}"
        if not re.fullmatch(self.pattern, self.path) or ".." in self.path.split("/"):
            return f"'{self}' must have the form {self.form}"
        return None

    def mounted(self, mounts: Mounts) -> str | None:
        """Returns its path in that storage, or None if it has to be downloaded."""
        return None

    def download(self, key: str) -> Path:
        """Returns a local copy, where no mount provides it. `key` is `train` or `eval`, for a data set."""
        if not self.downloader:
            raise BadInput(Problem("can't be reached from here; use a path, gs:// or hf://", file=self.text))
        path: Path = pkgutil.resolve_name(self.downloader)(self, key)
        return path


_SCHEMES: dict[str, type[Location]] = {}


class LocalPath(Location):
    """A text without a scheme: a path or, for a model that is no folder, its id on the hub."""

    scheme = ""
    is_remote = can_change = False

    @property
    def path(self) -> str:
        return self.text

    @property
    def hub_model(self) -> tuple[str, str | None] | None:
        return None if self.text.startswith(("/", ".", "~")) else _id_and_revision(self.text)


class BucketPath(Location):
    """An object, or a folder of them, in Cloud Storage."""

    scheme, form, pattern = "gs", "gs://BUCKET/PATH", r"[a-z0-9][a-z0-9._-]+(/.*)?"
    downloader = "trainer.sources.bucket_inputs:download"

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def name(self) -> str:
        """The object's name, or the folder's without its last slash."""
        return self.path.partition("/")[2].rstrip("/")

    def mounted(self, mounts: Mounts) -> str | None:
        return mounts.in_bucket(self.bucket, self.name)


class NfsPath(Location):
    """A file or a folder on the environment's NFS share."""

    scheme, form, pattern = "nfs", "nfs://PATH", r"[^/].*"

    def mounted(self, mounts: Mounts) -> str | None:
        return mounts.on_nfs(self.path)


class HubPath(Location):
    """An `hf://` location: a data set on the Hugging Face Hub, or an adapter's base model there."""

    scheme, form, pattern = "hf", "hf://ORG/NAME", r"[^/]+/.+"
    keys = (*_DATA_KEYS, "data.prompts")
    downloader = "trainer.sources.hub_datasets:download"
    is_public = True

    @property
    def hub_model(self) -> tuple[str, str | None] | None:
        return _id_and_revision(self.path)


class RunModelPath(Location):
    """A `run://` location: the model that an earlier run has trained or, as data, its answers."""

    scheme, form, pattern = "run", "run://NAME or run://NAME/HASH", r"[\w.-]+(/[0-9a-f]+)?"
    keys = (*MODEL_KEYS, *_DATA_KEYS)
    can_change = False  # without a change of its own id

    @property
    def experiment(self) -> str:
        return self.path.partition("/")[0]

    def mounted(self, mounts: Mounts) -> str | None:
        return mounts.model_of(self.path)


def names_a_run(location: str) -> bool:
    return isinstance(Location.parse(location), RunModelPath)


def experiment_in(location: str) -> str | None:
    """Returns the NAME of `run://NAME`, which stands for that experiment's current run."""
    found = Location.parse(location)
    return found.path if isinstance(found, RunModelPath) and re.fullmatch(r"[\w.-]+", found.path) else None


def _id_and_revision(text: str) -> tuple[str, str | None]:
    hub_id, _, revision = text.partition("@")
    return hub_id, revision or None
