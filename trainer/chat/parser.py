"""Parses what a model wrote into reasoning, text and tool calls, as its chat template writes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trainer.chat import reasoning
from trainer.chat.call_syntax import SYNTAXES, TAGGED, Call, UntypedArgument, literal
from trainer.chat.probes import ASK, CALL, CALLING, MARK, MARKED, MARKER, NAME, TOOL
from trainer.chat.renderer import TemplateRefusal
from trainer.chat.rewriting import calls_as_text
from trainer.chat.tokenizer import stop_token_ids
from trainer.chat.writer import ChatTemplate
from trainer.datasets.messages import CLOSE, OPEN, Message, split_reasoning


@dataclass(frozen=True)
class Answer:
    """One turn of the assistant, as a model wrote it or as a row gives it."""

    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[Message] = ()
    """In OpenAI's form. Arguments that can't be read stay a text."""
    cut_off: bool = False
    """Whether the model ran out of room before it stopped."""
    loops: bool = False
    """Whether it was cut off while it repeated itself, so that no room would have been enough."""

    @property
    def text(self) -> str:
        """The answer for a person to read: without its reasoning, and with its calls in <tool_call> tags."""
        turn = {"role": "assistant", "content": self.content, "tool_calls": self.tool_calls}
        return str(calls_as_text([turn])[0]["content"])

    def message(self) -> Message:
        """Returns the parts that it has, as predictions.jsonl holds them."""
        parts: Message = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        parts |= {"cut_off": self.cut_off, "loops": self.loops}
        return {"content": self.content} | {key: part for key, part in parts.items() if part}

    def completion(self, content: str) -> Message:
        """Returns the turn that reward and score functions get. `content` is the decoded output, whole."""
        parts = {"text": self.content, "reasoning_content": self.reasoning, "cut_off": self.cut_off}
        return {"role": "assistant", "content": content, **parts, "tool_calls": list(self.tool_calls)}


Reader = Callable[[str], tuple[str, list[Call]]]
Types = dict[tuple[str, str], bool]
Tools = Sequence[dict[str, Any]]
# The probes for a template's call syntax. The second tells apart those that differ only in their escapes.
ARGUMENTS = {"x": MARK, "y": [1]}, {"x": "it's a \\ \n"}


@dataclass(frozen=True)
class Delimiters:
    """The delimiters that a chat template writes around the assistant's reasoning and text."""

    reasoning_open: str = OPEN
    reasoning_close: str = CLOSE
    prompt_opens: bool = False
    """Whether the prompt may open the reasoning, so that the model writes only its end."""
    text_open: str = ""
    separator: str = ""
    """Stands between the parts, where each is a message of its own."""

    @classmethod
    def of(cls, template: ChatTemplate) -> Delimiters:
        try:
            _, plain = template.last_turn([ASK, MARKED])
            prompt, turn = template.last_turn([ASK, MARKED | {"reasoning_content": reasoning.WHY}])
        except TemplateRefusal:
            return cls()
        opening, _, between = turn.partition(MARK)[0].partition(reasoning.WHY)
        if not between.strip():
            return cls()
        close = first[0] if (first := MARKER.search(between)) else between.strip()
        text_open = plain.partition(MARK)[0].rpartition(close)[2].strip()
        separator = between.strip().removesuffix(text_open).strip()
        starts = [marker.start() for marker in MARKER.finditer(prompt)]
        opened = prompt[starts[-1] :] if starts else prompt.rstrip().rpartition("\n")[2]
        prompt_opens = not opening.strip()
        return cls(
            (opened if prompt_opens else opening).strip(),
            close,
            prompt_opens,
            text_open,
            separator if separator != close else "",
        )


class ResponseParser:
    """Turns a model's output into an `Answer`. Without a template, it knows <think> and <tool_call> tags."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._frames = Delimiters.of(self._template) if self._template else Delimiters()
        self.stop_ids = stop_token_ids(tokenizer)
        self._stops = tokenizer.convert_ids_to_tokens(self.stop_ids)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = _any_of(special)

    def parse(
        self,
        prompt_ids: Sequence[int],
        ids: Sequence[int],
        stopped: bool,
        tools: Tools = (),
        like: Answer | None = None,
    ) -> Answer:
        """`ids` are the output before any stop token. The calls of `like` and the `tools` type arguments."""
        text = self._decode(ids)
        return self._parse(self._decode(prompt_ids[-32:]), text, stopped, _types(tools, like))

    def reference(self, text: str) -> Answer:
        """Reads a row's answer, which has no reasoning, and its calls in <tool_call> tags."""
        text, calls = self._split_calls(text, {})
        return Answer(self._plain(text), tool_calls=calls)

    def misreading(self, prompt: str, turn: str, reference: str, tools: Tools) -> str | None:
        """Says what goes wrong if the model answers with this trained turn, or returns None."""
        written, *after = _any_of(self._stops).split(turn, maxsplit=1)
        wanted = self.reference(reference)
        if after and after[0].strip():
            return "the model would stop before the end of that turn"
        found = self._parse(prompt, written, True, _types(tools, wanted))
        if found.tool_calls != wanted.tool_calls:
            return "its tool calls can't be read back"
        if not wanted.tool_calls and found.content.split() != wanted.content.split():
            return "its text can't be read back"
        return None

    def so_far(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> Answer:
        """Returns as much of the reasoning and the text as further tokens can't change, for streaming."""
        frames, text = self._frames, self._decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        for start in "<tool_call>", self._call_start:
            text = text.partition(start)[0]
        pending = [OPEN, CLOSE, "<tool_call>", self._call_start, frames.separator]
        for frame in *pending, frames.reasoning_open, frames.reasoning_close, frames.text_open:
            begun = next((n for n in range(len(frame) - 1, 0, -1) if text.endswith(frame[:n])), 0)
            text = text[: len(text) - begun]
        found = self._parse(self._decode(prompt_ids[-32:]), text, False, {})
        return found if frames.text_open in text else replace(found, content="")

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False))

    def _plain(self, text: str) -> str:
        return self._special.sub("", text).strip()

    def _parse(self, prompt: str, text: str, stopped: bool, types: Types) -> Answer:
        frames = self._frames
        why, text = self._split_reasoning(text, prompt.rstrip().endswith(frames.reasoning_open), stopped)
        text, calls = self._split_calls(
            text.replace(frames.separator, "\n") if frames.separator else text, types
        )
        if calls and not why:  # Some templates write a turn's calls before all else.
            why, text = self._split_reasoning(text, False, stopped)
        if self._template:  # An end that is no stop token, as gpt-oss has, still ends the text.
            text = _any_of(self._template.turn_ends).split(text)[0]
        text = text.replace(frames.text_open, "")
        if frames.separator:
            text = text.replace(frames.reasoning_close, "")
        return Answer(self._plain(text), self._plain(why), calls, cut_off=not stopped)

    def _split_reasoning(self, text: str, opened: bool, stopped: bool) -> tuple[str, str]:
        """`opened` says that the prompt ends within the reasoning."""
        frames, start = self._frames, text.lstrip()
        for opening, close in (
            (frames.reasoning_open, frames.reasoning_close),
            (OPEN, CLOSE),
        ):
            if start.startswith(opening):
                why, _, rest = start.removeprefix(opening).partition(close)
                if frames.separator and (close + rest).startswith(frames.separator):
                    more, rest = self._split_reasoning(
                        (close + rest).removeprefix(frames.separator), False, stopped
                    )
                    why += f"\n{more}"
                return why, rest
        why, closed, rest = text.partition(frames.reasoning_close)
        if closed and (opened or frames.prompt_opens):
            return why, rest
        if opened and not stopped:  # A model that stops here was trained to answer without reasoning.
            return text, ""
        return split_reasoning({"role": "assistant", "content": text})

    def _split_calls(self, text: str, types: Types) -> tuple[str, list[Message]]:
        text, native = self._read_calls(text)
        text, tagged = TAGGED.split(text)
        return text, [_typed(name, arguments, types) for name, arguments in native + tagged]

    @cached_property
    def _read_calls(self) -> Reader:
        """Of the known syntaxes and the tokenizer's own parser, the one that reads most probes back."""
        readers: list[Reader] = [syntax.split for syntax in SYNTAXES]
        if getattr(self.tokenizer, "response_template", None):
            readers.append(self._by_response_template)
        turns = [self._calling(arguments) for arguments in ARGUMENTS]

        def probes_read(read: Reader) -> int:
            right = 0
            for turn, arguments in zip(turns, ARGUMENTS, strict=True):
                found = [_typed(name, given, {})["function"] for name, given in read(turn)[1]]
                right += found == [{"name": NAME, "arguments": arguments}]
            return right

        return max(readers, key=probes_read)

    def _by_response_template(self, text: str) -> tuple[str, list[Call]]:
        assert self._template
        with suppress(ValueError, TypeError):  # a malformed call stays text
            parsed = self.tokenizer.parse_response(text, prefix=self._template.attempt([ASK], prompt=True))
            if calls := [call.get("function", call) for call in parsed.get("tool_calls") or ()]:
                return parsed.get("content") or "", [(c.get("name"), c.get("arguments") or {}) for c in calls]
        return text, []

    def _calling(self, arguments: dict[str, Any]) -> str:
        """Returns a trained turn with this call, up to its stop token."""
        call = CALL | {"function": {"name": NAME, "arguments": arguments}}
        with suppress(TemplateRefusal):
            if self._template:
                _, turn = self._template.last_turn([ASK, CALLING | {"tool_calls": [call]}], [TOOL])
                return _any_of(self._stops).split(turn)[0]
        return ""

    @cached_property
    def _call_start(self) -> str:
        opening = self._calling(ARGUMENTS[0]).partition(NAME)[0].rpartition(self._frames.reasoning_close)[2]
        return first[0] if (first := MARKER.match(opening.strip())) else opening.strip() or "<tool_call>"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _types(tools: Tools, like: Answer | None) -> Types:
    """Tells for a function and a parameter whether it is a string: by `like`'s calls, or else by its tool."""
    types = {}
    for function in (tool.get("function", tool) for tool in tools):
        with suppress(AttributeError, KeyError, TypeError):  # People write schemas in other ways too.
            for key, schema in function["parameters"]["properties"].items():
                types[function["name"], key] = schema.get("type") == "string"
    for function in (call["function"] for call in like.tool_calls) if like else ():
        if isinstance(function["arguments"], dict):
            for key, value in function["arguments"].items():
                types[function["name"], key] = isinstance(value, str)
    return types


def _typed(name: str, arguments: Any, types: Types) -> Message:
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        if isinstance(value, UntypedArgument):
            arguments[key] = str(value)
            with suppress(ValueError):
                arguments[key] = arguments[key] if types.get((name, key)) else literal(value)
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
