"""Writes conversations with a tokenizer's chat template, losing none of their content."""

from functools import cached_property
from typing import Any

from trainer.chat.renderer import RenderedChat, Renderer
from trainer.chat.writer import ChatWriter
from trainer.datasets.messages import Message


class ChatTemplate(Renderer):
    """A tokenizer's chat template, which writes conversations without losing any of their content."""

    @cached_property
    def writer(self) -> ChatWriter:
        return ChatWriter(self)

    def write(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        options: dict[str, Any],
        prompt: bool = False,
    ) -> RenderedChat:
        """Rewrites what the template would drop or refuse. If that can't be done, `Refused` says why."""
        return self.writer.write([(messages, prompt)], tools, options)[0]

    def last_turn(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[str, str]:
        """Returns the text before the last trained turn, and that turn, as training has them."""
        conversation = self.write(messages, tools or [], options or {})
        *_, (start, end) = self.spans(conversation, len(conversation.text))
        return conversation.text[:start], conversation.text[start:end]
