"""Finds the tasks of lm-eval that `eval.benchmarks` names, without running their code or loading data."""

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from glob import glob
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import BadInput, Problem
from trainer.spec.evaluation import Eval, names_a_folder
from trainer.spec.local_imports import visible_files

KEY = "eval.benchmarks"
INSTALL = "install tunestack again, as tunestack[train,benchmarks]"
NO_ROOM_TO_GATHER = (
    "run on one device, and none has room for the whole model beside its training state; "
    "remove them, or choose larger GPUs or more of them"
)
_DEFINITION = re.compile(rb"""^["']?(?:task|group)["']?: *["']?([\w.-]+)""", re.MULTILINE)


@dataclass(frozen=True)
class Benchmark:
    """A task of lm-eval, or a group or tag of them, with the index that has their definitions."""

    name: str
    manager: Any
    """lm-eval's `TaskManager`."""
    limit: int
    """How many rows of each of its tasks are run, from the first on."""
    folder: Path | None = None
    """The user's folder that defines it."""


def has_lm_eval() -> bool:
    return find_spec("lm_eval") is not None


def find_benchmarks(settings: Eval, path_of: Callable[[str], Path | None]) -> list[Benchmark]:
    """Raises BadInput for those that can't be run. A folder that `path_of` has no path for is skipped."""
    if not has_lm_eval():
        raise _refusal(f"needs lm-eval; {INSTALL}")
    found, problems = list[Benchmark](), list[Problem]()
    for entry in settings.benchmarks:
        try:
            if not names_a_folder(entry):
                found.append(_checked(entry, _index([entry], None), None, settings.benchmark_rows))
            elif folder := path_of(entry):
                found += _in_folder(entry, folder.absolute(), settings.benchmark_rows)
        except BadInput as error:
            problems += error.problems
    tasks = [task for each in found for task in dict(_tasks(each.name, each.manager.task_index))]
    if twice := next((task for task in tasks if tasks.count(task) > 1), None):
        problems.append(Problem(f"names the task '{twice}' twice; remove or rename one", KEY))
    if problems:
        raise BadInput(*problems)
    return found


def _refusal(message: str) -> BadInput:
    return BadInput(Problem(message, KEY))


def _in_folder(entry: str, folder: Path, rows: int) -> list[Benchmark]:
    """Returns the folder's groups, and its tasks that are in none."""
    if not folder.is_dir():
        raise _refusal(f"'{entry}' is a file; name the folder that holds it")
    defined = {}
    for file in (each for each in visible_files(folder) if each.suffix == ".yaml"):
        where = f"'{entry.rstrip('/')}/{file.relative_to(folder)}'"
        try:
            content = yaml.load(file.read_bytes(), yaml.BaseLoader)  # which takes `!function` for text
        except yaml.YAMLError as error:
            raise _refusal(f"{where} isn't YAML ({' '.join(str(error).split())}); correct it") from None
        if isinstance(content, dict) and isinstance(name := content.get("group", content.get("task")), str):
            defined[name] = where
    if not defined:
        raise _refusal(f"'{entry}' has no .yaml file that defines a task of lm-eval; add one")
    index = (manager := _index(list(defined), folder)).task_index
    for name, where in defined.items():
        if name not in index:  # lm-eval passes over such a file in silence.
            raise _refusal(f"lm-eval can't read {where}; check its `include` and its tags")
        for data in _data_files(index[name].cfg.get("dataset_kwargs") or {}):
            if "://" not in data and not glob(str(folder / data), recursive=True):  # noqa: PTH207
                raise _refusal(f"{where} reads '{data}', which isn't there; its paths start at '{entry}'")
    members = {member for name in defined for member in _reached(name, index)}
    if not (roots := [name for name in defined if name not in members]):
        raise _refusal(f"the groups in '{entry}' hold each other; correct them")
    return [_checked(name, manager, folder, rows) for name in roots]


def _data_files(arguments: Mapping[str, Any]) -> list[str]:
    stated = arguments.get("data_files") or []
    by_split = stated.values() if isinstance(stated, dict) else [stated]
    files = [file for each in by_split for file in ([each] if isinstance(each, str) else each)]
    return [os.path.join(arguments.get("data_dir") or "", file) for file in files]  # noqa: PTH118 (URLs)


def _checked(name: str, manager: Any, folder: Path | None, rows: int) -> Benchmark:
    if name not in manager.task_index:
        raise _unknown(name)
    tasks = dict(_tasks(name, manager.task_index))
    for config in tasks.values():
        if config.get("unsafe_code"):  # Even loading such a task runs code from the hub.
            raise _refusal(
                f"'{name}' would run the model's answers as code, beside your credentials; remove it"
            )
        if config.get("doc_to_image") or config.get("doc_to_audio"):
            raise _refusal(f"'{name}' has images or audio, and only text is benchmarked; remove it")
    if not tasks:
        raise _refusal(f"'{name}' has no tasks; remove it")
    if rows < len(tasks):
        message = f"must be at least {len(tasks):,}, which is how many tasks '{name}' has"
        raise BadInput(Problem(message, "eval.benchmark_rows"))
    return Benchmark(name, manager, rows // len(tasks), folder)


def _unknown(name: str) -> BadInput:
    known = {each.decode() for _, text in _stock_files() for each in _DEFINITION.findall(text)}
    nearest = difflib.get_close_matches(name, sorted(known), n=1)
    fix = f"did you mean '{nearest[0]}'?" if nearest else "`lm-eval ls tasks` lists them."
    return _refusal(f"lm-eval has no task '{name}'; {fix} A folder is written as ./{name}")


def _members(config: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields the name of each member of a group, with the keys that the group gives it."""
    shared = {key: value for key, value in config.items() if key not in ("group", "task")}
    for item in config["task"] if isinstance(config.get("task"), list) else ():
        own = item if isinstance(item, dict) else {"task": item}
        yield str(own.get("group", own.get("task"))), shared | own


def _walk(
    name: str, index: Mapping[str, Any], given: Mapping[str, Any], above: tuple[str, ...] = ()
) -> Iterator[tuple[str, Mapping[str, Any] | None]]:
    """Yields the name, and then all that it holds. Only a task comes with its config."""
    entry = index.get(name)
    config = {**given, **entry.cfg} if entry and entry.cfg and "group" in entry.cfg else None
    if entry and not entry.cfg:  # a tag
        config = {**given, "group": name, "task": sorted(entry.tags)}
    config = config or {**(entry.cfg if entry else {}), **given}
    yield name, None if "group" in config else config
    for member, keys in _members(config) if name not in above else ():
        yield from _walk(member, index, keys, (*above, name))


def _reached(name: str, index: Mapping[str, Any]) -> list[str]:
    return [member for member, _ in _walk(name, index, {})][1:]


def _tasks(name: str, index: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for task, config in _walk(name, index, {}):
        if config is None:
            continue
        if task not in index and config.keys().isdisjoint(("dataset_path", "custom_dataset")):
            raise _unknown(task)
        yield task, config


def _index(names: list[str], folder: Path | None) -> Any:
    """Indexes only those of lm-eval's folders that mention what is needed. All of them take 15 s or more."""
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "0")  # The import would turn it on for our downloads.
    os.environ.setdefault("HF_EVALUATE_OFFLINE", "1")  # or a task could run a metric's code from the hub
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval.tasks").setLevel(logging.ERROR)  # A mounted ConfigMap shows each file twice.
    stock, sought = set[Path](), set[str]() if folder else set(names)
    while True:
        stock |= _stock_folders(sought)
        # Of two definitions, lm-eval takes the user's, or else that of the first folder. Here the last wins.
        paths = [*sorted(stock, key=lambda path: f"{path}/", reverse=True), *([folder] if folder else [])]
        manager = TaskManager(include_path=paths, include_defaults=False)
        index = manager.task_index
        missing = {member for name in names for member in _reached(name, index)} - index.keys()
        if _stock_folders(sought := missing) <= stock:
            return manager


def _stock_folders(names: set[str]) -> set[Path]:
    # Each pattern begins with its name, which makes the search many times faster.
    escaped = (re.escape(name.encode()) for name in names)
    words = [re.compile(rb"%b(?<![\w/-]%b)(?![\w-])" % (name, name)) for name in escaped]
    return {folder for word in words for folder, text in _stock_files() if word.search(text)}


@cache
def _stock_files() -> list[tuple[Path, bytes]]:
    """Returns each of lm-eval's folders of tasks, with the text of its definitions and their templates."""
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    texts = []
    for folder in filter(Path.is_dir, (Path(spec.origin).parent / "tasks").iterdir()):
        files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
        own = (file.read_bytes() for file in files if file.suffix not in (".md", ".py", ".pyc"))
        texts.append((folder, b"\n".join(own)))
    return texts
