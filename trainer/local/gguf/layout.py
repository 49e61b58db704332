"""Finds what a chat template puts around each part of a conversation, in terms that Ollama can follow."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.chat import ChatTemplate, Message, shared_length, to_json
from trainer.chat.probes import SCHEMA
from trainer.datasets.messages import CLOSE, REASONING_KEYS
from trainer.local.gguf.chat_template import MEDIA

START, END = "start", "end"
SHOWN = 40  # characters of a difference
SYSTEM, TOOLS = "QzSystemQz", "QzToolsQz"  # their places in an opening
FORMS: dict[str, Callable[[str], str]] = {
    "json": to_json,
    "plain": str,
    "trimmed": lambda text: text.strip(" \n\t\r"),
}
# Whether a template writes a whole tool or only its function, and with what indent.
TOOL_FORMATS = [(whole, indent) for indent in (None, 4, 2) for whole in (True, False)]

# Probes, with a letter for each turn: user, picture, assistant, result, and a call that is alone, is one of
# two, follows text, or follows reasoning.
CHATS = "u", "uau", "uauau"
PICTURES = "p", "pau", "uap", "pap"
CALLS = "ucr", "ucrau", "ucrcr"
RARER_CALLS = "u2rr", "utr", "ucrtr", "uwr", "uwrwr"


class CannotFollow(Exception):
    """The error for a chat template that Ollama can't follow. It says what Ollama would write differently."""


@dataclass
class TemplateLayout:
    """A chat template as an opening, followed by each part's text with a fixed gap before it."""

    openings: dict[tuple[bool, bool], list[str]] = field(default_factory=dict)
    """By whether the request has a system prompt, and tools."""
    gaps: dict[tuple[str, str], str] = field(default_factory=dict)
    """By the kinds of the parts before and after."""
    forms: dict[str, str] = field(default_factory=dict)
    """How each kind's text is written, as a key of FORMS."""
    tool_format: tuple[bool, int | None] | None = None
    between_tools: str = ""
    before_arguments: str = ""
    call_tag: str = ""
    """What a model writes before a call."""
    thinks: bool = False

    def has(self, kind: str) -> bool:
        return any(following == kind for _, following in self.gaps)

    def tool_text(self, tool: Message) -> str:
        assert self.tool_format
        whole, indent = self.tool_format
        return json.dumps(tool if whole else tool["function"], ensure_ascii=False, indent=indent)

    def render(self, messages: list[Message], tools: Sequence[Message]) -> str:
        """Returns what Ollama writes with `go_template`."""
        system = "\n\n".join(turn["content"] for turn in messages if turn["role"] == "system")
        filled = {
            SYSTEM: FORMS[self.forms.get("system", "plain")](system),
            TOOLS: self.between_tools.join(map(self.tool_text, tools)),
        }
        text = "".join(filled.get(piece, piece) for piece in self.openings[bool(system), bool(tools)])
        last = START
        for kind, written in _parts(_as_ollama_collates(messages), self.has("thinking")):
            if kind == "arguments":
                text += self.before_arguments + written
            else:
                text += self.gaps.get((last, kind), "") + FORMS[self.forms.get(kind, "plain")](written)
                last = kind
        return text + self.gaps.get((last, END), "")


class LayoutProber:
    """A reader of a chat template's layout, from what the template writes for test conversations."""

    def __init__(self, template: ChatTemplate, bos: str) -> None:
        """`bos` is what Ollama puts before the prompt by itself."""
        self.template, self.bos = template, bos

    def layout(self, pictures: bool, tools: bool) -> TemplateLayout:
        layout = TemplateLayout(thinks=self.template.reads(CLOSE))
        needed = [*CHATS, *(PICTURES if pictures else ()), *(CALLS if tools else ())]
        listed = [_tool(1), _tool(2)] if tools else []
        for kind, letters in ("system", "su"), ("user", "u"), ("assistant", "uau"), ("tool", "ucr"):
            if tools or kind != "tool":
                layout.forms[kind] = self._form(kind, letters, listed)
        layout.forms["picture"] = layout.forms["user"]
        if pictures:
            openings = {kind: self._opening(kind[0], []) for kind in ("user", "picture")}
            shared = openings["user"][: shared_length(*openings.values())]
            layout.gaps |= {(START, kind): text.removeprefix(shared) for kind, text in openings.items()}
        for given in ([], listed) if tools else ([],):
            for letters in "u", "su":
                first_gap = layout.gaps.get((START, "user"), "")
                opening = self._opening(letters, given).removesuffix(first_gap)
                opening = _with_place_for_tools(layout, opening, given) if given else opening
                layout.openings[letters == "su", bool(given)] = re.split(f"({SYSTEM}|{TOOLS})", opening)
        for letters in *needed, *(RARER_CALLS if tools else ()):
            self._find_gaps(layout, _conversation(letters), listed if "r" in letters else [])
        if tools and ("user", "call") not in layout.gaps:
            raise CannotFollow("the template doesn't write a call's arguments as JSON")
        for letters in needed:
            for given in [listed] if "r" in letters else [[], listed]:
                self.require_same(layout, _conversation(letters), given, "a test conversation")
                self.require_same(layout, _conversation(f"s{letters}"), given, "a test conversation")
        if tools:
            layout.call_tag = _call_tag(layout)
        return layout

    def require_same(
        self, layout: TemplateLayout, messages: list[Message], tools: Sequence[Message], name: str
    ) -> None:
        """Ollama keeps no order of an earlier call's arguments, so both sides get them sorted."""
        messages = list(map(_with_sorted_arguments, messages))
        trained, served = self._written(messages, tools), layout.render(messages, tools)
        if trained != served:
            at = shared_length(trained, served)
            got, wanted = served[at : at + SHOWN], trained[at : at + SHOWN]
            raise CannotFollow(f"in {name}, it would write {got!r} where the template has {wanted!r}")

    def _written(self, messages: list[Message], tools: Sequence[Message]) -> str:
        return self.template.attempt(messages, list(tools), prompt=True).removeprefix(self.bos)

    def _form(self, kind: str, letters: str, tools: list[Message]) -> str:
        content = ' Qz"FormQz '
        turns = [
            turn | {"content": content} if turn["role"] == kind else turn for turn in _conversation(letters)
        ]
        text = self._written(turns, tools)
        if to_json(content) in text:
            return "json"
        return "plain" if content.lstrip() in text and content.rstrip() in text else "trimmed"

    def _opening(self, letters: str, tools: list[Message]) -> str:
        turns = _conversation(letters)
        opening, found, _ = self._written(turns, tools).partition(turns[-1]["content"])
        if not found:
            raise CannotFollow("the template doesn't write a question as it is given")
        return opening

    def _find_gaps(self, layout: TemplateLayout, turns: list[Message], tools: list[Message]) -> None:
        """Adds none if the template leaves a part out."""
        rest, last, gaps = self._written(turns, tools), START, {}
        for kind, written in _parts(turns, True):
            gap, found, rest = rest.partition(FORMS[layout.forms.get(kind, "plain")](written))
            if not found:
                return
            if kind == "arguments":
                layout.before_arguments = gap
                continue
            if last != START:
                gaps[last, kind] = gap
            last = kind
        layout.gaps = gaps | {(last, END): rest} | layout.gaps


def _with_place_for_tools(layout: TemplateLayout, opening: str, tools: list[Message]) -> str:
    for layout.tool_format in TOOL_FORMATS:
        first, second = (re.escape(layout.tool_text(tool)) for tool in tools)
        if found := re.search(f"{first}(.*){second}", opening, re.DOTALL):
            layout.between_tools = found[1]
            return opening.replace(found[0], TOOLS)
    raise CannotFollow("the template doesn't list tools as JSON before the first question")


def _call_tag(layout: TemplateLayout) -> str:
    """Ollama looks for this in an answer, and then for a tool's name and a JSON object."""
    written = layout.gaps["user", "call"].removeprefix(layout.gaps["user", "assistant"])
    tag = written.partition("{")[0].strip().partition("\n")[0] or "{ "
    if written == layout.gaps["user", "call"] or not tag.isprintable() or '"' in tag:
        raise CannotFollow("the template's calls don't begin in a way that Ollama can find")
    return tag


def _parts(messages: list[Message], with_thinking: bool) -> Iterator[tuple[str, str]]:
    """Yields each part's kind and text. Only the reasoning since the last question counts."""
    asked = max((index for index, turn in enumerate(messages) if turn["role"] == "user"), default=0)
    for index, turn in enumerate(messages):
        role, calls = turn["role"], turn.get("tool_calls", ())
        thought = next((turn[key] for key in REASONING_KEYS if turn.get(key)), None)
        if thought and with_thinking and index > asked:
            yield "thinking", thought
        if role != "system" and (turn["content"] or not calls):
            yield "picture" if role == "user" and MEDIA in turn["content"] else role, turn["content"]
        for call in calls:
            yield "call", call["function"]["name"]
            yield "arguments", to_json(call["function"]["arguments"])


def _as_ollama_collates(messages: list[Message]) -> list[Message]:
    """Joins the texts of consecutive turns of one speaker."""
    joined: list[Message] = []
    for turn in messages:
        if joined and joined[-1]["role"] == turn["role"] != "tool":
            joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n\n{turn['content']}"}
        else:
            joined.append(turn)
    return joined


def _with_sorted_arguments(turn: Message) -> Message:
    def in_order(call: Message) -> Message:
        arguments = json.loads(json.dumps(call["function"]["arguments"], sort_keys=True))
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | {"tool_calls": list(map(in_order, turn["tool_calls"]))} if "tool_calls" in turn else turn


def _conversation(letters: str) -> list[Message]:
    def calling(*numbers: int, **keys: Any) -> Message:
        functions = [{"name": f"QzName{n}Qz", "arguments": {"x": f"QzValue{n}Qz"}} for n in numbers]
        calls = [
            {"id": f"call{n:05}", "type": "function", "function": f}
            for n, f in zip(numbers, functions, strict=True)
        ]
        return {"role": "assistant", "content": "", "tool_calls": calls, **keys}

    turns = []
    for n, letter in enumerate(letters):
        text = f"QzText{n}Qz"
        kinds = {
            "s": {"role": "system", "content": SYSTEM},
            "u": {"role": "user", "content": text},
            "p": {"role": "user", "content": MEDIA + text},
            "a": {"role": "assistant", "content": text},
            "r": {
                "role": "tool",
                "content": text,
                "name": f"QzName{n - 1}Qz",
                "tool_call_id": f"call{n - 1:05}",
            },
            "c": calling(n),
            "2": calling(n, n + 1),
            "t": calling(n, content=text),
            "w": calling(n, reasoning_content=text),
        }
        turns.append(kinds[letter])
    return turns


def _tool(number: int) -> Message:
    function = {"name": f"QzTool{number}Qz", "description": "y", "parameters": SCHEMA}
    return {"type": "function", "function": function}
