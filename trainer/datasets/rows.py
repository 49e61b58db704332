"""Defines the limits on a row, and the errors for a broken row and a dropped one."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from trainer.errors import Problem

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 100
MAX_PROBLEMS = 20  # broken rows that are reported

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels; flatten it"

Row = dict[str, Any]

IGNORED = -100  # the label of a token that isn't trained
# The reasons for dropping a row that a larger `train.max_length` would keep.
PROMPT_TOO_LONG = "a prompt that fills train.max_length"
ANSWER_TOO_LONG = "an answer that ends beyond train.max_length"
EQUAL_WHEN_CUT = "a chosen and a rejected answer that differ only beyond train.max_length"
# TRL gives these a meaning of its own, or passes arguments of these names to the reward functions.
RESERVED = {"prompts", "completions", "completion_ids", "trainer_state", "image", "images", "environment"}


class PaddedRow(Row):
    """A row of a table whose objects have been given the keys of other rows' objects, as nulls."""


class BrokenRow(Exception):
    """An error in a row of data, which stops the run."""


class DroppedRow(Exception):
    """The reason to skip a valid row that has nothing to learn from. Such rows are counted by it."""


@dataclass(frozen=True)
class UnusedColumn(Problem):
    """The error for a column, or a key of turns, that looks meant to affect training but has no effect."""

    column: str = ""
    """As `data.ignore_columns` would list it."""


def in_yaml(name: str | Iterable[str]) -> str:
    """Returns a column's name, or a list of them, as a line of YAML must write it."""
    if not isinstance(name, str):
        return f"[{', '.join(map(in_yaml, name))}]"
    name = name.replace("\ufeff", "").strip()
    plain = re.fullmatch(r"(?!(true|false|yes|no|on|off|null)$)[^\W\d][\w .-]*", name, re.I)
    return name if plain else json.dumps(name, ensure_ascii=False)


def column_name(written: str) -> str:
    """Normalizes the case and spacing of a column's name."""
    return "_".join(written.replace("\ufeff", "").lower().split())


def columns_of(record: Row) -> Row:
    """Returns what reward and score functions get of a record: each column by its written and plain name."""
    columns = {name: value for key, value in record.items() for name in (column_name(key), key.strip())}
    return {name: value for name, value in columns.items() if name not in RESERVED}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(keys: Iterable[str]) -> str:
    cut = (f"{key[:100]}..." if len(key) > 100 else key for key in keys)  # a form has questions for names
    names = [key if key.isprintable() else repr(key) for key in cut]
    return ", ".join([*names[:20], "..."] if len(names) > 20 else names) or "none"


def keys_found(keys: Iterable[str]) -> str:
    return f"keys found: {listed(keys)}"
