"""Finds the modules beside a user's Python file that it imports, without running it."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_IMPORT = re.compile(rb"^[ \t]*(from\s+[\w.]+\s+import\s*\([^)]*\)|(?:from|import)\s.*)", re.MULTILINE)


def local_imports(program: Path) -> dict[str, Path]:
    """Returns the files that it imports from its folder, and that they import in turn, by their paths there.

    A package comes whole, with its data. A folder without `__init__.py` may be anything, such as `wandb/`,
    so only the modules that are imported from it come.
    """
    program = program.resolve()  # as Python does, to find a script's folder
    folder, found, unread = program.parent, {program}, [program]
    while unread:
        file = unread.pop()
        for module in _imports(file, file.parent.relative_to(folder).parts):
            new = set(_files(folder, module)) - found
            found |= new
            unread += [path for path in new if path.suffix == ".py"]
    return {path.relative_to(folder).as_posix(): path for path in sorted(found - {program})}


def visible_files(folder: Path) -> list[Path]:
    """Returns the files at any depth of a folder, less the hidden ones."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.is_file())


def _files(folder: Path, module: list[str]) -> list[Path]:
    for name in module:
        # A listing tells capitals apart on any file system, as the pod will.
        entries = os.listdir(folder) if os.access(folder, os.R_OK) else []  # noqa: PTH208
        if name in entries and (folder / name / "__init__.py").is_file():
            return [file for file in visible_files(folder / name) if file.parent.name != "__pycache__"]
        if f"{name}.py" in entries and (folder / f"{name}.py").is_file():
            return [folder / f"{name}.py"]
        if name not in entries or not (folder := folder / name).is_dir():
            break
    return []


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Yields the parts of each dotted name that may be a module."""
    for node in (node for tree in _parsed(file) for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = [*start, *(node.module.split(".") if node.module else ())]
            yield from ([*module, alias.name] for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if function in ("import_module", "__import__"):
                yield str(node.args[0].value).split(".")


def _parsed(file: Path) -> list[ast.Module]:
    """A file for a newer Python than this one doesn't parse, but each of its imports does."""
    source = file.read_bytes() if os.access(file, os.R_OK) else b""
    trees = []
    with warnings.catch_warnings(action="ignore"):
        with suppress(SyntaxError, ValueError, RecursionError):
            return [ast.parse(source)]
        for statement in _IMPORT.findall(source):
            with suppress(SyntaxError, ValueError):
                trees.append(ast.parse(statement))
    return trees
