"""Composes a prompt, or a JSON answer, from several of a row's columns."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from trainer.datasets.json_records import SpeltNumber
from trainer.datasets.messages import to_json
from trainer.datasets.rows import BrokenRow, Row
from trainer.datasets.turns import as_text
from trainer.spec.data import PromptTemplate


def filled_prompt(template: PromptTemplate, keys: Sequence[str], record: Row) -> tuple[str, str]:
    """Returns the prompt, and its values without the text around them. With no value, it is empty."""
    values = {key: _cell(record[key], key) for key in keys}
    asked = " ".join(sorted(values.values()))
    return template.pattern.format(*map(values.get, keys)) if asked.strip() else "", asked


def json_answer(keys: Mapping[str, str], record: Row) -> str:
    """Returns an object with each name, and the value of its key. A row with no value has no answer."""
    values = [record[key] for key in keys.values()]
    if all(not value.strip() if isinstance(value, str) else _is_missing(value) for value in values):
        return ""
    return "{" + ", ".join(f"{to_json(name)}: {_json(record[key], key)}" for name, key in keys.items()) + "}"


def _cell(value: Any, key: str) -> str:
    return _json(value, key) if isinstance(value, list | dict) else as_text(value, f"'{key}'")


def _json(value: Any, key: str) -> str:
    """Writes JSON in which a number keeps its spelling."""
    if isinstance(value, str):
        return to_json(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(str(k))}: {_json(each, key)}" for k, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_json(each, key) for each in value) + "]"
    if _is_missing(value):
        return "null"
    if isinstance(value, float) and not isinstance(value, SpeltNumber) and math.isinf(value):
        raise BrokenRow(f"'{key}' is {value}, which JSON can't hold; put it in quotes")
    text = as_text(value, f"'{key}'")
    return text if isinstance(value, int | float | Decimal) else to_json(text)


def _is_missing(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing cell as NaN
