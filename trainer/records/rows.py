"""What is said of a single row at any stage: its limits, and the two ways in which it can fail."""

from collections.abc import Iterable
from typing import Any

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 100
MAX_TURNS = 10_000

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels; flatten it"

Row = dict[str, Any]

MAX_PROBLEMS = 20  # broken rows that are reported


class BrokenRow(Exception):
    """A mistake in a row. It stops the run."""


class DroppedRow(Exception):
    """A sound row with nothing to learn from. It is counted under this reason."""


def column_name(written: str) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(written.replace("\ufeff", "").lower().split())


def keys_found(keys: Iterable[str]) -> str:
    cut = (key[:100] + "..." * (len(key) > 100) for key in keys)  # a form's export has questions for names
    names = [key if key.isprintable() else repr(key) for key in cut]
    return f"keys found: {', '.join(names[:20]) or 'none'}{', ...' * (len(names) > 20)}"
