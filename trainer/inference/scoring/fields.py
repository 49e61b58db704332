"""Compares two JSON objects field by field, for the score `json_fields`."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from trainer.spec.evaluation import JSON_FIELDS

MOST_FIELDS = 50  # More are no schema, and their names may be the rows' own text.
_UNSAFE = re.compile(r"[^\w -]")  # A field's name reaches Markdown and the terminal.


def fields_of(canonical: str | None) -> dict[str, str] | None:
    """Returns each field's value as JSON, by the name of its figure. None unless the text is an object."""
    value = json.loads(canonical) if canonical else None
    return dict(_flattened(value, JSON_FIELDS)) if isinstance(value, dict) else None


def _flattened(value: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """A nested object's fields count one by one. A list counts as a whole."""
    for key, each in value.items():
        name = f"{prefix}.{_UNSAFE.sub(_escaped, key)}"
        if isinstance(each, dict) and each:
            yield from _flattened(each, name)
        else:
            yield name, json.dumps(each)


def _escaped(match: re.Match[str]) -> str:
    return {".": "%2E", "~": "%7E"}.get(match[0]) or quote(match[0], safe="", errors="surrogatepass")


def share_right(answer: dict[str, str] | None, reference: dict[str, str]) -> float:
    """A field that the answer adds is as wrong as one that it lacks."""
    if answer is None:
        return 0.0
    names = answer.keys() | reference.keys()
    return sum(answer.get(name) == reference.get(name) for name in names) / len(names) if names else 1.0


def field_names(references: Iterable[dict[str, str] | None]) -> list[str]:
    return list(dict.fromkeys(name for fields in references for name in fields or ()))
