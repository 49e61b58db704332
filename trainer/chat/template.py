"""A tokenizer's chat template, understood by trying it: few say where the assistant's turns are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from trainer.chat import rewriting
from trainer.chat.rewriting import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates write today's date, which would give a resumed run other rows.
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_DAY = datetime(2024, 7, 26)

MARK = "QzMarkQz"
ASK: Message = {"role": "user", "content": "QzAskQz"}
REPLY: Message = {"role": "assistant", "content": "QzReplyQz"}
MARKED: Message = {"role": "assistant", "content": MARK}
CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": MARK}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "QzResultQz"}
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "QzToolQz", "parameters": SCHEMA}}


def shared_length(*sequences: Sequence[object]) -> int:
    """The length of the start that they have in common."""
    differing = (
        i for i, items in enumerate(zip(*sequences, strict=False)) if items.count(items[0]) < len(items)
    )
    return next(differing, min(map(len, sequences)))


class Refused(Exception):
    """The template raised an error."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """As the template took them."""
    text: str
    render: Callable[[list[Message], bool], str]
    """Writes other messages with the same tools and options; True opens the assistant's next turn."""


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._sources = {
            has_tools: TODAY.sub(
                lambda call: repr(FIXED_DAY.strftime(call[2])),
                tokenizer.get_chat_template(tools=[TOOL] if has_tools else None),
            )
            for has_tools in (False, True)
        }
        plain = self._render([ASK, MARKED])
        if MARK not in plain or ASK["content"] not in plain:
            raise Refused("it doesn't write the content of both the user's and the assistant's turns")
        self._takes_system = MARK in self._try([{"role": "system", "content": MARK}, ASK, REPLY])
        self._takes_tools = "QzToolQz" in self._try([ASK, REPLY], [TOOL])
        with_call = self._try([ASK, CALLING, RESULT, REPLY], [TOOL])
        self._takes_calls = MARK in with_call and RESULT["content"] in with_call

        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]

        def tokens_in(text: str) -> list[str]:
            return sorted((t for t in added if t in text), key=lambda t: (text.index(t), -len(t)))

        self._closing = plain.rpartition(MARK)[2].rstrip()
        between = self._try([ASK, MARKED, ASK, REPLY]).partition(MARK)[2].partition(ASK["content"])[0]
        self.turn_ends = list(dict.fromkeys(tokens_in(self._closing)[:1] + tokens_in(between)[:1]))
        """The tokens that end the assistant's last turn and its earlier ones."""
        last_call = self._try([ASK, CALLING], [TOOL]).partition(MARK)[2]
        answered_call = with_call.partition(MARK)[2].partition(RESULT["content"])[0]
        self.call_ends = [token for token in self.turn_ends if token in last_call + answered_call]
        """The tokens that end a turn with tool calls."""
        if self._takes_calls and not self.call_ends:
            next_header = tokens_in(answered_call.removeprefix(last_call))[:1]
            self.call_ends = tokens_in(last_call)[-1:] if tokens_in(self._closing) else next_header

    def write(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        options: dict[str, Any],
        prompt: bool = False,
    ) -> Conversation:
        """Nothing that the template would drop or refuse is lost: it is rewritten in terms that it takes."""
        if tools and not self._takes_tools:
            messages, tools = rewriting.tools_in_system_turn(messages, tools), []
        if not self._takes_calls and any("tool_calls" in m or m["role"] == "tool" for m in messages):
            messages = rewriting.calls_as_text(messages)
        if not self._takes_system:
            messages = rewriting.system_in_user_turn(messages)

        def render(messages: list[Message], prompt: bool) -> str:
            return self._render(messages, tools, prompt, options)

        try:
            return Conversation(messages, render(messages, prompt), render)
        except Refused:
            messages = rewriting.calls_numbered(rewriting.merged(messages))
            return Conversation(messages, render(messages, prompt), render)

    def spans(self, conversation: Conversation, before: int) -> Iterator[tuple[int, int]]:
        """Where each trained turn lies in the text, its end token included, up to the character `before`."""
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

    def _start(self, conversation: Conversation, index: int) -> int:
        """Where the model takes over: after the prompt that it would be given for this turn."""
        messages, text = conversation.messages, conversation.text
        prompt = conversation.render(messages[:index], True) if index else ""
        if prompt and text.startswith(prompt):
            return len(prompt)
        # The template writes a turn differently once others follow. So change this turn alone, and compare.
        try:
            changed = conversation.render([*messages[:index], MARKED, *messages[index + 1 :]], False)
        except Refused:  # a tool's result with no call before it
            changed = conversation.render([*messages[:index], MARKED], False)
        return shared_length(text, changed.partition(MARK)[0])

    def _end(self, text: str, message: Message, start: int, limit: int) -> int:
        calls, after = message.get("tool_calls", ()), start
        for written in (message["content"].strip(), *(call["function"]["name"] for call in calls)):
            if (found := text.find(written, after, limit)) >= 0:
                after = found + len(written)
        tokens = self.call_ends if calls and self.call_ends else self.turn_ends
        ends = [at + len(token) for token in tokens if (at := text.find(token, after, limit)) >= 0]
        if ends:
            return min(ends)
        if limit == len(text):
            return len(text.rstrip())
        closing = text.find(self._closing, after, limit)
        return closing + len(self._closing) if closing >= 0 else after

    def _try(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return self._render(messages, tools)
        except Refused:
            return ""

    def _render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        prompt: bool = False,
        options: dict[str, Any] | None = None,
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=cast(Any, tools or None),
                chat_template=self._sources[bool(tools)],
                add_generation_prompt=prompt,
                tokenize=False,
                **(options or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Refused(str(error)) from None
        return cast(str, text)
