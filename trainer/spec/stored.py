"""Reads the recipe in the run.json of one of our trainer's runs, and refuses a damaged one."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from trainer.errors import BadInput, Problem
from trainer.runs.folder import RESTORE, RUN_JSON, RunFolder
from trainer.spec import Recipe

_ALWAYS = "recipe", "precision"
_SINCE_FORMAT_2 = "chooses", "loading", "data_fingerprint"


def recipe_in(description: Mapping[str, Any], folder: RunFolder) -> Recipe:
    needed = _ALWAYS if description.get("format") == 1 else _ALWAYS + _SINCE_FORMAT_2
    if lacking := [key for key in needed if key not in description]:
        raise BadInput(Problem(f"has no {lacking[0]}; {RESTORE}", file=str(folder.path / RUN_JSON)))
    try:
        return Recipe.model_validate(description["recipe"])
    except ValidationError as error:
        raise unreadable(error, folder) from None


def unreadable(error: ValidationError, folder: RunFolder) -> BadInput:
    first = error.errors()[0]
    key = ".".join(map(str, ("recipe", *first["loc"])))
    return BadInput(Problem(f"{first['msg']}; correct it, or {RESTORE}", key, str(folder.path / RUN_JSON)))


def mistyped_keys(recipe: Mapping[str, Any]) -> Iterator[Problem]:
    """Another release's recipe may have other keys, but not other types."""
    try:
        Recipe.model_validate(recipe)
    except ValidationError as error:
        for each in error.errors():
            if each["type"].endswith(("_type", "_parsing")):
                yield Problem(f"recipe.{'.'.join(map(str, each['loc']))} has the wrong type")
