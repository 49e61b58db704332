"""Defines a chat message as the readers produce it and chat templates take it."""

import json
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
IMAGE = "\ufdd0\ufdd1"  # marks an image's place in a turn's content, with characters that no text has
WRITTEN_IMAGE = "<image>"  # how people write that
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
OPEN, CLOSE = "<think>", "</think>"


class Arguments(dict[str, Any]):
    """A tool call's arguments as a dict, with the row's own JSON text for templates that want text."""

    spelling: str


def split_reasoning(message: Message) -> tuple[str, str]:
    """Returns a turn's reasoning and answer. A model whose prompt opens the block writes only its end."""
    answer = message["content"]
    if message["role"] != "assistant" or (len(message) == 2 and CLOSE not in answer):
        return "", answer
    found = [message[key].strip() for key in REASONING_KEYS if key in message]
    before, closed, after = answer.partition(CLOSE)
    if closed and (before.lstrip().startswith(OPEN) or (OPEN not in before and after.startswith("\n"))):
        found.append(before.lstrip().removeprefix(OPEN).strip())
        answer = after.lstrip("\n")
    return "\n\n".join(dict.fromkeys(filter(None, found))), answer


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def shared_length(*sequences: Sequence[object]) -> int:
    """Returns the length of their common prefix."""
    for index, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return index
    return min(map(len, sequences))
