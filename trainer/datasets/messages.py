"""Defines a chat message as the readers produce it and chat templates take it."""

import json
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
IMAGE = "\ufdd0\ufdd1"  # marks an image's place in a turn's content, with characters that no text has
WRITTEN_IMAGE = "<image>"  # how people write that


class Arguments(dict[str, Any]):
    """A call's arguments that the row holds as JSON text, which some templates write as it is."""

    spelling: str


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def shared_length(*sequences: Sequence[object]) -> int:
    """Returns the length of their common prefix."""
    differing = (
        i for i, items in enumerate(zip(*sequences, strict=False)) if items.count(items[0]) < len(items)
    )
    return next(differing, min(map(len, sequences)))
