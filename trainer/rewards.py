"""The user's reward functions, each named as `FILE.py:FUNCTION`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from trainer.errors import BadInput, Problem, suggest
from trainer.sources import local_path


def load_rewards(rewards: Sequence[str]) -> list[Callable[..., Any]]:
    modules: dict[str, ModuleType] = {}
    functions, problems = [], []
    for reward in rewards:
        file, _, name = reward.rpartition(":")
        if file not in modules:
            modules[file] = _import(file, f"tunestack_rewards_{len(modules)}")
        known = {key: value for key, value in vars(modules[file]).items() if callable(value)}
        if name not in known:
            problems.append(Problem(f"has no function {name}; {suggest(name, known)}", "rewards", file))
        elif all(
            given.kind != given.VAR_KEYWORD for given in inspect.signature(known[name]).parameters.values()
        ):
            message = f"{name} must take further keywords: write def {name}(completions, **kwargs)"
            problems.append(Problem(message, "rewards", file))
        else:
            functions.append(known[name])
    if problems:
        raise BadInput(*problems)
    return functions


def _import(file: str, name: str) -> ModuleType:
    loader = SourceFileLoader(name, str(local_path(file)))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = loader.path
    try:  # from source, so that no __pycache__ lands beside the user's file
        exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))
    except Exception as error:
        raise BadInput(Problem(f"can't be imported: {error!r}", "rewards", file)) from error
    return module
