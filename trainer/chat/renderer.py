"""Renders a chat template, and probes it to learn what it can write and where the answers are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from trainer.chat import probes, reasoning, rewriting
from trainer.chat.probes import ASK, CALL, CALLING, MARK, MARKED, NAME, NAMED_CALL, REPLY, RESULT, TOOL
from trainer.datasets.messages import IMAGE, REASONING_KEYS, Message, shared_length, split_reasoning
from trainer.internals.transformers import compile_chat_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates write today's date, which would give a resumed run other rows.
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_DAY = datetime(2024, 7, 26)
PLAIN_KEYS = frozenset(("role", "content", "weight"))


class TemplateRefusal(Exception):
    """The error for a conversation that a chat template rejects, or can't keep all of."""


@dataclass(frozen=True)
class RenderedChat:
    """A conversation as text, as a chat template has written it."""

    messages: list[Message]
    """As the template took them."""
    text: str
    render: Callable[[list[Message], bool], str]
    """Writes other messages with the same tools and options; True opens the assistant's next turn."""
    notes: tuple[str, ...] = ()
    """What the user should know of how it was written."""
    form: tuple[str, ...] = ()
    """The names of the rewrites that it took."""


class Renderer:
    """Runs a chat template, and knows from probing it what it supports and where its turns end."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._sources = {
            has_tools: with_fixed_day(tokenizer.get_chat_template(tools=[TOOL] if has_tools else None))
            for has_tools in (False, True)
        }
        self._dialect = False, False
        plain = self.render([ASK, MARKED])
        if MARK not in plain or ASK["content"] not in plain:
            raise TemplateRefusal("it doesn't write the content of both the user's and the assistant's turns")
        self.takes_system = self._takes_system()
        self.takes_tools = probes.TOOL_MARK in self.attempt([ASK, REPLY], [TOOL])
        self.takes_calls = self._find_dialect()
        with_call = self.attempt([ASK, CALLING, RESULT, REPLY], [TOOL])

        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]

        def tokens_in(text: str) -> list[str]:
            return sorted((t for t in added if t in text), key=lambda t: (text.index(t), -len(t)))

        self._closing = plain.rpartition(MARK)[2].rstrip()
        between = self.attempt([ASK, MARKED, ASK, REPLY]).partition(MARK)[2].partition(ASK["content"])[0]
        inside = set(tokens_in(self._between_parts()))

        def first_end(text: str) -> list[str]:
            """Prefers a token that ends the whole turn to one that ends each of its parts."""
            return sorted(tokens_in(text), key=inside.__contains__)[:1]

        last = first_end(self._closing)
        earlier = last if last and last[0] in between else tokens_in(between)[:1]
        self.turn_ends = list(dict.fromkeys(last + (earlier if inside else tokens_in(between)[:1])))
        """The tokens that end the assistant's last turn and its earlier ones."""
        last_call = self.attempt([ASK, CALLING], [TOOL]).partition(MARK)[2]
        answered_call = with_call.partition(MARK)[2].partition(RESULT["content"])[0]
        self.call_ends = [token for token in self.turn_ends if token in last_call + answered_call]
        """The tokens that end a turn with tool calls."""
        if self.takes_calls and not self.call_ends:
            next_header = tokens_in(answered_call.removeprefix(last_call))[:1]
            self.call_ends = tokens_in(last_call)[-1:] if tokens_in(self._closing) else next_header
        self.inner_tokens = inside - set(last)
        """The tokens between the parts of one turn. Generation mustn't stop there, though some end turns."""

    def _between_parts(self) -> str:
        """Returns what it writes between a turn's reasoning and its text, and between two calls."""
        thinking = MARKED | dict.fromkeys(REASONING_KEYS, reasoning.WHY)
        after_reasoning = self.attempt([ASK, thinking]).partition(reasoning.WHY)[2].rpartition(MARK)[0]
        calls = self.attempt([ASK, CALLING | {"tool_calls": [CALL, NAMED_CALL]}], [TOOL])
        return after_reasoning + calls.partition(MARK)[2].rpartition(MARK)[0]

    @cached_property
    def _compiled(self) -> Callable[..., str] | None:
        """Renders plain turns without `apply_chat_template`, which spends most of its time on copies."""
        from transformers import PreTrainedTokenizerBase

        if type(self._tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
            return None
        template = compile_chat_template(self._sources[False])
        names = {**template.globals, "tools": None, "documents": None, **self._tokenizer.special_tokens_map}
        return lambda **given: "".join(
            template.root_render_func(template.new_context(names | given, shared=True))
        )

    def _takes_system(self) -> bool:
        """Returns whether it writes a system turn, and not as if the assistant had said it."""
        text = self.attempt([{"role": "system", "content": MARK}, ASK, REPLY])
        return MARK in text and text != self.attempt([MARKED, ASK, REPLY])

    def _find_dialect(self) -> bool:
        """Settles on the form in which the template writes a call and its result, if there is one."""
        dialects = [(False, False), (True, False), (False, True), (True, True)]
        for dialect in dialects:
            self._dialect = dialect
            text = self.attempt([ASK, CALLING, RESULT, REPLY], [TOOL])
            as_python = repr({"x": MARK}) in text
            if MARK in text and RESULT["content"] in text and not as_python:
                return True
        self._dialect = False, False
        return False

    @cached_property
    def needs_result_names(self) -> bool:
        """Whether it has a place for the name of a result's function, which it fills even without one."""
        results = RESULT | {"name": NAME}, {"role": "tool", "content": RESULT["content"]}
        named, unnamed = (
            self.attempt([ASK, CALLING | {"tool_calls": [NAMED_CALL]}, result], [TOOL]).partition(MARK)[2]
            for result in results
        )
        frame = named.split(NAME)
        return len(frame) > 1 and bool(re.fullmatch(r"\w*".join(map(re.escape, frame)), unnamed))

    def reads(self, argument: str) -> bool:
        return any(argument in source for source in self._sources.values())

    def spans(self, conversation: RenderedChat, before: int) -> Iterator[tuple[int, int]]:
        """Yields where each trained turn lies in the text, with its end token, up to character `before`."""
        messages, text = conversation.messages, conversation.text
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        end = 0
        following = self._start(conversation, replies[0]) if replies else 0
        for index, next_index in zip(replies, [*replies[1:], None], strict=False):
            start = max(following, end)
            if start >= before:
                return
            following = len(text) if next_index is None else self._start(conversation, next_index)
            end = self._end(text, messages[index], start, max(start, following))
            if messages[index].get("weight") != 0:
                yield start, end

    def _start(self, conversation: RenderedChat, index: int) -> int:
        """Returns where the model takes over: after the prompt that it would be given for this turn."""
        messages, text = conversation.messages, conversation.text
        prompt = conversation.render(messages[:index], True) if index else ""
        if prompt and text.startswith(prompt):
            return len(prompt)
        # The template writes a turn differently once others follow. So change this turn alone, and compare.
        try:
            changed = conversation.render([*messages[:index], MARKED, *messages[index + 1 :]], False)
        except TemplateRefusal:  # a tool's result with no call before it
            changed = conversation.render([*messages[:index], MARKED], False)
        return shared_length(text, changed.partition(MARK)[0])

    def _end(self, text: str, message: Message, start: int, limit: int) -> int:
        calls, after = message.get("tool_calls", ()), start
        said = split_reasoning(message)
        for written in (*map(str.strip, said), *(call["function"]["name"] for call in calls)):
            if (found := text.find(written, after, limit)) >= 0:
                after = found + len(written)
        tokens = self.call_ends if calls and self.call_ends else self.turn_ends
        ends = [at + len(token) for token in tokens if (at := text.find(token, after, limit)) >= 0]
        if ends:
            # DeepSeek's older templates close a turn with several calls, but not a turn with one.
            closers = "|".join(map(re.escape, self.turn_ends)) if calls and any(self._dialect) else ""
            closed = re.compile(rf"<[^<>]*>(?:{closers})").match(text, min(ends), limit) if closers else None
            return closed.end() if closed else min(ends)
        if limit == len(text):
            return len(text.rstrip())
        closing = text.find(self._closing, after, limit)
        return closing + len(self._closing) if closing >= 0 else after

    def attempt(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        prompt: bool = False,
        options: dict[str, Any] | None = None,
    ) -> str:
        """Renders the messages, and returns an empty text if the template refuses them."""
        try:
            return self.render(messages, tools, prompt, options)
        except TemplateRefusal:
            return ""

    def in_dialect(self, messages: list[Message]) -> list[Message]:
        """Returns the messages as `apply_chat_template` must get them."""
        return [rewriting.in_dialect(m, *self._dialect) for m in messages] if any(self._dialect) else messages

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        prompt: bool = False,
        options: dict[str, Any] | None = None,
    ) -> str:
        plain = not (tools or options) and all(PLAIN_KEYS.issuperset(message) for message in messages)
        messages = [_in_parts(m) if IMAGE in m["content"] else m for m in messages]
        try:
            if plain and messages and self._compiled:
                return self._compiled(messages=messages, add_generation_prompt=prompt)
            text = self._tokenizer.apply_chat_template(
                self.in_dialect(messages),
                tools=cast(Any, tools or None),
                chat_template=self._sources[bool(tools)],
                add_generation_prompt=prompt,
                tokenize=False,
                **(options or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(str(error)) from None
        return cast(str, text)


def with_fixed_day(source: str) -> str:
    return TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call[2])), source)


def _in_parts(message: Message) -> Message:
    pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
    parts = [{"type": "image"} if text == IMAGE else {"type": "text", "text": text} for text in pieces]
    return message | {"content": parts}
