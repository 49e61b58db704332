"""Hashes a local input's content, as a run's id counts it."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer import variables
from trainer.errors import BadInput, Problem
from trainer.spec.local_imports import local_imports, visible_files
from trainer.spec.recipe import CODE_KEYS, Recipe


def named_files(path: Path, is_code: bool, images: Sequence[str] = ()) -> dict[str, Path]:
    """Returns a file with its neighbours or images, or a folder's visible files, by their paths in a pod."""
    if path.is_file():
        beside = local_imports(path) if is_code else {name: path.parent / name for name in images}
        return {path.name: path} | beside
    return {file.relative_to(path).as_posix(): file for file in visible_files(path)}


def digest_of(path: Path, files: dict[str, Path]) -> str:
    """Hashes the files. A lone file's suffix counts, as it says how to read it, but its name doesn't."""
    total = hashlib.sha256()
    for name, file in files.items():
        with file.open("rb") as stream:
            content = hashlib.file_digest(stream, "sha256").digest()
        total.update(os.fsencode(file.suffix if file == path else name) + b"\0" + content)
    return total.hexdigest()


def require_unchanged(
    recipe: Recipe,
    find: Callable[[str], Path] = lambda location: variables.mounted(location) or Path(location),
    images: Callable[[Recipe, str, Path], Sequence[str]] = lambda *_: (),
    skip: Sequence[str] = (),
) -> None:
    """Refuses an input that was replaced after the run's id was made from it.

    `find` gives a location's path, and `images` the images that its rows name. `skip` lists keys.
    """
    expected = json.loads(os.environ.get(variables.DIGESTS, "{}"))
    message = "has changed since the run's id was made from it; restore it, or start again, under a new id"
    problems = []
    for key, location in recipe.locations():
        if key not in skip and (digest := expected.pop(location, None)):
            path = find(location)
            if digest_of(path, named_files(path, key in CODE_KEYS, images(recipe, location, path))) != digest:
                problems.append(Problem(f"'{location}' {message}", key))
    if problems:
        raise BadInput(*problems)
