"""Loads the user's reward and score functions, each named as `FILE.py:FUNCTION`."""

import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.errors import BadInput, Problem, suggest
from trainer.location import names_a_run
from trainer.sources.locations import local_path
from trainer.spec.local_imports import local_imports


def load_rewards(
    rewards: Sequence[str], load_model: Callable[[str], Callable[..., Any]] | None = None
) -> list[Callable[..., Any]]:
    """`load_model` loads those that are reward models."""
    models = list(filter(names_a_run, rewards)) if load_model else []
    functions = iter(load_functions([each for each in rewards if each not in models], "rewards"))
    return [load_model(each) if load_model and each in models else next(functions) for each in rewards]


def load_functions(rewards: Sequence[str], key: str) -> list[Callable[..., Any]]:
    """`key` is the one that names them, for errors."""
    modules: dict[str, ModuleType] = {}
    functions, problems = [], []
    beside: dict[str, bytes] = {}
    for reward in rewards:
        file, _, name = reward.rpartition(":")
        if file not in modules:
            _allow_local_imports(file, key, beside)
            modules[file] = _import(file, f"tunestack_{key.rpartition('.')[2]}_{len(modules)}", key)
        known = {each: value for each, value in vars(modules[file]).items() if callable(value)}
        if name not in known:
            problems.append(Problem(f"has no function {name}; {suggest(name, known)}", key, file))
        elif not _takes_keywords(known[name]):
            message = f"{name} must take further keywords: write def {name}(completions, **kwargs)"
            problems.append(Problem(message, key, file))
        else:
            functions.append(known[name])
    if problems:
        raise BadInput(*problems)
    return functions


def _takes_keywords(function: Callable[..., Any]) -> bool:
    return any(each.kind == each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def _allow_local_imports(file: str, key: str, offered: dict[str, bytes]) -> None:
    """Puts the file's folder on the path. A process has one module of each name, so a clash is refused.

    `offered` holds the local imports of the files before this one.
    """
    path = local_path(file).resolve()
    modules = local_imports(path)
    own = {name: source.read_bytes() for name, source in modules.items()}
    for name, content in own.items():
        module = name.removesuffix(".py").removesuffix("/__init__")
        loaded = getattr(sys.modules.get(module.partition("/")[0]), "__file__", None)
        same = name in offered or (loaded and Path(loaded).is_relative_to(path.parent))
        if offered.get(name, content) != content:
            message = f"imports {name}, and another of your files has a different one; rename one of them"
            raise BadInput(Problem(message, key, file))
        if loaded and not same and name.endswith(".py") and "/" not in module:
            message = f"imports {name}, but the trainer has loaded a library of that name; rename it"
            raise BadInput(Problem(message, key, file))
    offered |= own
    if modules:
        sys.path.insert(0, str(path.parent))


def _import(file: str, name: str, key: str) -> ModuleType:
    loader = SourceFileLoader(name, str(local_path(file)))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = loader.path
    try:  # from source, so that no __pycache__ lands beside the user's file
        exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))
    except Exception as error:
        raise BadInput(Problem(f"can't be imported: {error!r}", key, file)) from error
    return module
