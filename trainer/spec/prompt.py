"""Parses `data.prompt`, a text with `{column}` in it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

LITERAL_BRACES = "write {{ and }} for braces that are text"
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


@dataclass(frozen=True)
class PromptTemplate:
    """A text with places for columns. All that stands between two braces is a column's name."""

    columns: tuple[str, ...]
    """The name in each place."""
    pattern: str
    """For `str.format`, which takes the places' values in order."""

    @classmethod
    def parse(cls, text: str) -> "PromptTemplate":
        columns, pieces = [], _BRACES.split(text)
        for index in range(1, len(pieces), 2):
            if (piece := pieces[index]) in ("{{", "}}"):
                continue
            if not (name := piece[1:-1].strip()):
                raise ValueError(
                    f"has a {piece!r} with no column's name; write {{NAME}}, or {LITERAL_BRACES}"
                )
            columns.append(name)
            pieces[index] = "{}"
        if not columns:
            raise ValueError("names no column, so every row would ask the same; write {NAME} where one goes")
        return cls(tuple(columns), "".join(pieces))


def _checked(value: Any) -> Any:
    if isinstance(value, dict):  # as YAML reads a text that begins with a brace
        raise ValueError('must be a text; put it in quotes, as in "{NAME}"')
    if isinstance(value, str):
        PromptTemplate.parse(value)
    return value


Prompt = Annotated[str, BeforeValidator(_checked)]
