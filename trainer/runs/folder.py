"""Defines the run folder: the names of its files, their formats, and how they are written.

The folder may be a mounted bucket, so each file is written whole, once through.
"""

from __future__ import annotations

import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainer.errors import BadInput, Problem
from trainer.runs import schema
from trainer.runs.ranking import block

T = TypeVar("T")

FORMAT = 2
RUNS = "runs"  # holds each run's folder as NAME/HASH: in a workspace, in the bucket and on NFS
RUN_JSON, RESULT_JSON, ENDED_JSON, METRICS_JSONL = "run.json", "result.json", "ended.json", "metrics.jsonl"
MODEL, CHECKPOINTS, LOGS, TENSORBOARD = "model", "checkpoints", "logs", "tensorboard"
ROWS = "rows"  # what the run's first start prepared
TOKENS = "tokens"  # in ROWS: the large files, which only training needs
RESUMING = CHECKPOINTS, f"{ROWS}/{TOKENS}"  # the folders that a finished run can do without
MODEL_CARD = "README.md"  # in the model's folder
TRAINED_BY_US = "Trained with tunestack"  # as that card says
PROMPTS = "prompts.npz"  # in ROWS and in the model's folder: the hashes of the prompts that shaped the model
FACTS, QUESTIONS = "facts.json", "questions.json"  # in ROWS
ADAPTER_CONFIG = "adapter_config.json"  # in an adapter's folder
# In the order in which the loaders prefer them.
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
MODEL_WEIGHTS = "model.safetensors", "pytorch_model.bin"
MERGED, EXPORT = "merged", "export"  # what `tunestack merge` and `tunestack export` write
PREDICTIONS_JSONL = "predictions.jsonl"
ANSWERS_JSONL = "answers.jsonl"  # of `task: generate`: each row, with its answer
DATASET = "dataset"  # and the folder that `data.train: run://NAME` reads
DATASET_JSONL = f"{DATASET}/rows.jsonl"
WORKING = "working"  # what the run's programs wrote to their working directory
TORCHTUNE = "torchtune"  # holds what that runtime writes
MARKER = "complete.json"  # of a checkpoint or the rows, written after their other files
START_PREFIX = f"{LOGS}/start-"
FIRST_START = f"{START_PREFIX}00001.json"
PARENT_JSON = f"{LOGS}/parent.json"  # the run that `model: run://NAME` stood for at the first start
LOG_SUFFIX = ".log"
ANY_RUN = f"{RUNS}/*/*"
OUTCOMES_GLOB = f"{ANY_RUN}/{{result,ended}}.json"  # in Cloud Storage's syntax
STEP_FILE = re.compile(r"step-([1-9][0-9]*)/(.+)")  # under checkpoints/: the step, and the file's name

RESTORE = "restore it from a copy, as `tunestack fetch` does"  # the fix for a damaged file
NO_OBJECT = "is cut off, or holds no JSON object"

HEARTBEAT_TIMEOUT_SECONDS = 45  # after which a start that never recorded its end counts as dead
AT_ONCE = 8  # files that are hashed or transferred
STALE_PAUSES_SECONDS = (0.05, 0.2, 1)
_LOG_NAME = re.compile(rf"{LOGS}/attempt-\d+-(?P<began>\d{{8}}T\d{{6}}Z)-node-(?P<node>\d+)-")
_WRITTEN_BEFORE_RUN_JSON = {LOGS, ENDED_JSON, ROWS, TORCHTUNE, WORKING}
_STORAGE_FAULTS = {
    *(errno.EDQUOT, errno.ENOSPC),  # a full disk
    *(errno.ECONNABORTED, errno.EIO, errno.ENOTCONN, errno.EROFS, errno.ESTALE, errno.ETIMEDOUT),
}


class Superseded(Exception):
    """The error of a start that was taken for dead, and whose folder a later start now has."""


@dataclass
class StartRecord:
    """The record of one start of a run, logs/start-N.json, which its launcher rewrites as a heartbeat."""

    run: str
    attempt: int
    step: int
    """That of the newest checkpoint when it began."""
    began: float
    machine: str
    pid: int
    seconds: float = 0
    exit_code: int | None = None
    waited: float | None = None
    """The seconds from its launcher's start until it began. Earlier releases didn't record them."""
    usd_per_hour: float | None = None
    """The price of all of its nodes. None if it is unknown, as on a laptop or in an earlier release."""
    nodes: int = 1
    node: str = ""
    """The name of the first, by which runs that share it are found."""

    @property
    def held_seconds(self) -> float:
        return (self.waited or 0) + self.seconds

    @classmethod
    def parse(cls, content: Mapping[str, Any] | None) -> StartRecord | None:
        """Returns None for a record that is damaged, or is being written."""
        known = {key: value for key, value in (content or {}).items() if key in cls.__annotations__}
        times = known.get("began"), known.get("seconds", 0), known.get("waited") or 0
        figures = *times, known.get("usd_per_hour") or 0
        if None not in map(schema.number, figures) and not schema.misfit(known, schema.START):
            with suppress(TypeError):  # A key is missing.
                return cls(**known)
        return None


class Description(dict[str, Any]):
    """The content of run.json: what a run trains, what it chose, and the fingerprints of its inputs."""

    @property
    def run(self) -> str | None:
        stated = self.get("run")
        return stated if stated and isinstance(stated, str) else None

    @property
    def is_script(self) -> bool:
        """Whether a script or torchtune wrote the folder."""
        return "script" in self

    @property
    def is_by_trainer(self) -> bool:
        return "data_fingerprint" in self

    @property
    def generates(self) -> bool:
        """Whether the run answers prompts, and so has no model."""
        return self.recipe.get("task") == "generate" and not self.is_script

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings as they were stored. `trainer.spec.stored` validates them."""
        return block(self, "recipe")

    @property
    def chosen(self) -> dict[str, float]:
        """The values that the trainer chose for the keys that the experiment omits."""
        return schema.numbers(block(self, "chosen"))

    @property
    def precision(self) -> str:
        """A script's run doesn't record its own."""
        return str(self.get("precision", "fp32"))

    @property
    def model_revision(self) -> str | None:
        return self.get("model_revision")

    @property
    def data_fingerprint(self) -> str | None:
        return self.get("data_fingerprint")

    @property
    def weights(self) -> dict[str, str]:
        """The fingerprints of its `model` and its `base`, and their commits on the hub."""
        return block(self, "weights")

    @property
    def inputs(self) -> Iterator[tuple[str, str, str]]:
        """The key, the location and the fingerprint of each remote input."""
        for key, locations in block(self, "inputs").items():
            for location, fingerprint in locations.items():
                yield key, location, fingerprint

    @property
    def model_files(self) -> dict[str, dict[str, Any]]:
        """The size and the hash of each file that it saved in model/."""
        return block(self, "model_files")

    def require_known_format(self, folder: str) -> None:
        if not isinstance(self.get("format"), int):
            fix = "choose another folder, or restore that file"
            raise BadInput(
                f"{folder} holds something other than a run, as its {RUN_JSON} has no format; {fix}"
            )
        if self["format"] > FORMAT:
            raise BadInput(f"{folder} was written by a newer tunestack; upgrade to open it")


def run_path(run: str) -> str:
    """Returns where a run's folder is, relative to the workspace, the bucket or the NFS share."""
    return f"{RUNS}/{run}"


def run_of(path: str) -> str:
    """Returns the id of the run that a path under `run_path` belongs to."""
    return "/".join(path.split("/")[1:3])


def start_name(number: int) -> str:
    return f"{START_PREFIX}{number:05}.json"


def notified_name(attempt: int, *, finished: bool) -> str:
    """Returns the file that one pod creates to tell the webhook. A run that is out of time may yet finish."""
    return f"{LOGS}/notified-{attempt}-{'finished' if finished else 'ended'}"


def checkpoint_name(step: int | str) -> str:
    return f"{CHECKPOINTS}/step-{step}"


def complete_steps(names: Iterable[str]) -> list[int]:
    """Returns the steps of the checkpoints whose markers are among these files."""
    pattern = checkpoint_name(r"(\d+)/") + re.escape(MARKER)
    return [int(match[1]) for name in names if (match := re.fullmatch(pattern, name))]


def log_stem(attempt: int, node: int) -> str:
    """Returns how the names of this process's files under logs/ begin."""
    return f"attempt-{attempt}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-node-{node}-{os.getpid()}"


def log_origin(name: str) -> tuple[str, int]:
    """Returns when a log was begun, and on which node."""
    parts = _LOG_NAME.match(name)
    return (parts["began"], int(parts["node"])) if parts else ("", 0)


def is_run_folder(path: Path) -> bool:
    """Tells whether a run has begun there. One that fails to load its model has logs, but no run.json."""
    return os.path.isfile(path / RUN_JSON) or (  # noqa: PTH113 (Path's raises if the name is too long)
        os.path.isdir(path) and any(path.glob(f"{START_PREFIX}*.json"))  # noqa: PTH112
    )


def in_parallel(work: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    names = list(names)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return dict(zip(names, pool.map(work, names), strict=True))


def files_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def storage_fault(error: Exception) -> bool:
    """Tells whether a full disk or a dead mount caused the error. Rust libraries say so in words alone."""
    if isinstance(error, OSError) and error.errno:
        return error.errno in _STORAGE_FAULTS
    return any(int(number) in _STORAGE_FAULTS for number in re.findall(r"\(os error (\d+)\)", str(error)))


def reopening(use: Callable[[], T]) -> T:
    """Retries after ESTALE, a mounted bucket's answer for an open file that another node has rewritten."""
    for pause in STALE_PAUSES_SECONDS:
        try:
            return use()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return use()


def parse_json(text: bytes) -> dict[str, Any] | None:
    """Returns the JSON object, or None if the text is no object or was cut off while it was written."""
    try:
        content = json.loads(text)
    except (RecursionError, ValueError):
        return None
    return content if isinstance(content, dict) else None


@contextmanager
def refusing_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except (IsADirectoryError, PermissionError) as error:
        raise BadInput(Problem(f"can't be read ({error.strerror}); {RESTORE}", file=str(path))) from None


def read_json(path: Path) -> dict[str, Any] | None:
    """Returns the file's JSON object, or None if the file is missing or holds none."""
    with refusing_unreadable(path), suppress(FileNotFoundError):
        return parse_json(reopening(path.read_bytes))
    return None


def require_types(content: Mapping[str, Any], types: Any, file: Path) -> None:
    """Refuses a file's content that doesn't fit `types`, which is one of `schema`'s."""
    if wrong := schema.misfit(content, types):
        raise BadInput(Problem(f"{wrong}; correct it, or {RESTORE}", file=str(file)))


def format_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Overwrites the file without emptying it first, since a full disk would leave it empty."""

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(format_json(content))
            file.truncate()

    reopening(write)


@dataclass
class RunFolder:
    """A run's output folder, as the process that writes it sees it. `RunRecord` is for those who read it."""

    path: Path
    run: str | None = None
    """The id of the run that means to write here."""
    start: int = 0
    """The N of the logs/start-N.json that allows this process to write; 0 if it knows of none."""

    @property
    def model(self) -> Path:
        return self.path / MODEL

    @property
    def logs(self) -> Path:
        return self.path / LOGS

    @property
    def finished(self) -> bool:
        return read_json(self.path / RESULT_JSON) is not None

    def starts(self) -> dict[int, Path]:
        """Returns the paths of the run's start records by their numbers, oldest first."""
        numbers = {path.stem.removeprefix("start-"): path for path in self.logs.glob("start-*.json")}
        return dict(sorted((int(number), path) for number, path in numbers.items() if number.isdecimal()))

    def markers(self) -> list[str]:
        found = self.path.glob(f"{checkpoint_name('*')}/{MARKER}")
        return [path.relative_to(self.path).as_posix() for path in found]

    def description(self) -> Description:
        """Returns run.json, or {} if it is missing or cut off. Refuses a folder that isn't this run's."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"{self.path} is a file; choose a folder for the output")
        record = read_json(self.path / RUN_JSON)
        if record is None:
            names = {entry.name for entry in self.path.glob("[!.]*")}
            ours = self.starts() or self.markers()
            if names - _WRITTEN_BEFORE_RUN_JSON and not ours:
                raise BadInput(f"{self.path} holds something other than a run; choose an empty folder")
            return Description()
        found = Description(record)
        found.require_known_format(str(self.path))
        require_types(found, schema.DESCRIPTION, self.path / RUN_JSON)
        if self.run and found.get("run") not in (None, self.run):
            raise BadInput(f"{self.path} holds the run {found['run']}, not {self.run}; choose another folder")
        return found

    def require_lead(self) -> None:
        """Raises Superseded after a later start. It lists the folder, as NFS caches missing names."""
        if self.start and max(self.starts(), default=0) > self.start:
            raise Superseded(f"a later start has taken over {self.path}, so this one stops")

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        self.require_lead()
        write_json(self.path / name, content)

    def describe(self, description: Mapping[str, Any]) -> None:
        self.write(RUN_JSON, {"format": FORMAT, **description})

    def add_to_description(self, keys: Mapping[str, Any]) -> None:
        self.describe({**self.description(), **keys})

    def write_lines(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps(line) + "\n" for line in lines)
        self.require_lead()
        reopening(lambda: (self.path / name).write_text(text))
