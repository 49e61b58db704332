"""Verifies that a chat template drops, reorders or misattributes no part of a conversation.

A row's own words can't show that, since they repeat. So the template also writes the row's skeleton: the same
turns, with a numbered mark for each piece. Rows with one structure share a skeleton, which is checked once.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from trainer.chat import reasoning
from trainer.chat.rewriting import owners
from trainer.datasets.messages import REASONING_KEYS, Message, split_reasoning, to_json

MARKS = re.compile(r"Qz(?:why|text|call)\d+x\d+Qz")
NAMES = re.compile(r"Qzname\d+x\d+Qz")
SWITCHES = re.compile(r"<[^<>\s]*>|(?<!\w)/\w+")  # such as /no_think, which a template may consume
WORDS = re.compile(r"\w+")


class LostContent(Exception):
    """The error for a piece of a conversation that a chat template drops or misplaces."""


class TurnStructure(NamedTuple):
    """The structure of a chat turn without its words, which is all that a skeleton keeps."""

    role: str
    has_text: bool
    reasoning_in: str | None = None
    masked: bool = False
    calls: tuple[bool, ...] = ()
    """For each call, whether it has an id."""
    owner: tuple[int, int] | None = None
    labels: tuple[str, ...] = ()
    """The keys by which a result names its call."""


Structure = tuple[TurnStructure, ...]


def structure_of(messages: list[Message]) -> Structure:
    turns = []
    answered = owners(messages)
    for index, message in enumerate(messages):
        why, text = split_reasoning(message)
        if len(message) == 2 and not why and not answered:
            turns.append(TurnStructure(message["role"], bool(text.strip())))
            continue
        place = "reasoning_content" if any(key in message for key in REASONING_KEYS) else "content"
        calls = tuple("id" in call for call in message.get("tool_calls", ()))
        labels = tuple(key for key in ("name", "tool_call_id") if key in message and index in answered)
        facts = place if why else None, message.get("weight") == 0, calls, answered.get(index), labels
        turns.append(TurnStructure(message["role"], bool(text.strip()), *facts))
    return tuple(turns)


def skeleton(structure: Structure) -> list[Message]:
    messages: list[Message] = []
    for index, turn in enumerate(structure):
        message: Message = {"role": turn.role, "content": _mark("text", index) if turn.has_text else ""}
        if turn.reasoning_in == "content":
            message["content"] = _mark("why", index).join(reasoning.TAGS) + message["content"]
        elif turn.reasoning_in:
            message[turn.reasoning_in] = _mark("why", index)
        for number, has_id in enumerate(turn.calls):
            function = {
                "name": _mark("name", index, number),
                "arguments": {"x": _mark("call", index, number)},
            }
            call = {"id": f"Qi{index:04}{number:03}"} if has_id else {}
            message.setdefault("tool_calls", []).append(call | {"type": "function", "function": function})
        if turn.owner:
            call = messages[turn.owner[0]]["tool_calls"][turn.owner[1]]
            labels = {"name": _mark("name", *turn.owner), "tool_call_id": call.get("id", "Qunmatched")}
            message |= {key: labels[key] for key in turn.labels}
        messages.append(message | {"weight": 0} if turn.masked else message)
    return messages


def missing(structure: Structure, text: str) -> list[tuple[str, int]]:
    """Returns the kind and the turn of each piece that the skeleton's text lacks."""
    found = {*MARKS.findall(text), *NAMES.findall(text)}
    return [(kind, index) for mark, kind, index in _pieces(structure) if mark not in found]


def lost(structure: Structure, kind: str, index: int, how: str = "drops") -> LostContent:
    role = structure[index].role
    text = {"tool": "a tool's result", "assistant": "the assistant's text"}.get(role, f"the {role} text")
    piece = {"why": "the reasoning", "text": text}.get(kind, "a tool call")
    return LostContent(f"it {how} {piece} in turn {index + 1}")


def require_order(structure: Structure, written: list[Message], text: str) -> None:
    """Checks the order of the pieces in `written`. The opening system text may stand anywhere."""
    places, pieces = _places(text), {mark: (kind, index) for mark, kind, index in _pieces(structure)}
    opening = next((index for index, turn in enumerate(structure) if turn.role != "system"), 0)
    reached = -1
    for message in written:
        marks = [m for m in MARKS.findall(to_json(message)) if m in places and pieces[m][1] >= opening]
        if early := next((mark for mark in marks if places[mark] < reached), None):
            raise lost(structure, *pieces[early], "moves")
        reached = max([reached, *(places[mark] for mark in marks)])


def require_owners(structure: Structure, written: list[Message], text: str, needs_names: bool) -> None:
    """Checks that each result belongs to the call named beside it, or else to the next in order."""
    places = _places(text)
    results = sorted(
        (places[_mark("text", index)], turn.owner, index)
        for index, turn in enumerate(structure)
        if turn.owner and turn.has_text
    )
    if not results:
        return
    names = [_mark("name", *owner) for _, owner, _ in results]
    ids = {c["function"]["name"]: c.get("id") for message in written for c in message.get("tool_calls", ())}
    empty = {_mark("name", *turn.owner) for turn in structure if turn.owner and not turn.has_text}
    if labels := [name for name in _labels(text) if name not in empty]:
        right = _distinct(labels) == _distinct(name for name in names if name not in empty)
    else:
        calls = [places[_mark("call", *owner)] for _, owner, _ in results]
        in_order = all(first <= second for first, second in pairwise(calls))
        right = not needs_names and (in_order or all(text.count(ids.get(name) or "\0") > 1 for name in names))
    if not right:
        raise LostContent(
            f"it doesn't give each tool result to its own call, from turn {results[0][2] + 1} on"
        )


def require_masks(structure: Structure, text: str, spans: list[tuple[int, int]], before: int) -> None:
    places = _places(text)
    for mark, kind, index in _pieces(structure):
        if (place := places.get(mark, before)) < before:
            trained = structure[index].role == "assistant" and not structure[index].masked
            if trained != any(start <= place < end for start, end in spans):
                raise lost(structure, kind, index, "leaves no way to train" if trained else "would train")


def require_words(messages: list[Message], text: str, dropped: Iterable[tuple[str, int]]) -> None:
    """Checks that no text was dropped for what it says, as when a template cuts a turn at a tag."""
    at = 0
    for index, message in enumerate(messages):
        why, answer = split_reasoning(message)
        pieces = [("why", why), ("text", answer.strip())]
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            pieces += [("call", each) for f in functions for each in _texts([f["name"], f["arguments"]])]
        for kind, piece in pieces:
            if (found := text.find(piece, at)) >= 0:
                at = found
            elif (kind, index) not in dropped and not _holds_words(text, piece):
                raise lost(structure_of(messages), kind, index, "drops some of")


def _holds_words(text: str, piece: str) -> bool:
    """Looks for the words in their order, whatever the template escapes or trims between them."""
    words = WORDS.findall(SWITCHES.sub(" ", piece))
    for spelt in words, (json.dumps(word)[1:-1] for word in words):
        at = 0
        if all((at := text.find(word, at)) >= 0 for word in spelt):
            return True
    return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for member in value.items() if isinstance(value, dict) else value:
            yield from _texts(member)


def _mark(kind: str, index: int, number: int = 0) -> str:
    return f"Qz{kind}{index}x{number}Qz"


def _pieces(structure: Structure) -> Iterator[tuple[str, str, int]]:
    """Yields the mark, the kind and the turn of each piece."""
    for index, turn in enumerate(structure):
        counts = {"why": bool(turn.reasoning_in), "text": turn.has_text}
        for kind, count in (counts | dict.fromkeys(("name", "call"), len(turn.calls))).items():
            yield from ((_mark(kind, index, number), kind, index) for number in range(count))


def _places(text: str) -> dict[str, int]:
    return {found[0]: found.start() for found in reversed(list(MARKS.finditer(text)))}


def _distinct(names: Iterable[str]) -> list[str]:
    return [name for name, _ in groupby(names)]


def _labels(text: str) -> Iterator[str]:
    """A name first stands in its call. Where it stands again, apart from that call, it labels a result."""
    arguments_seen: set[str] = set()
    named: set[str] = set()
    for mark in re.findall(f"{NAMES.pattern}|{MARKS.pattern}", text):
        if not NAMES.match(mark):
            arguments_seen.add(mark.replace("call", "name"))
        elif mark in named and mark in arguments_seen:
            yield mark
        else:
            named.add(mark)
