"""Defines an answer as a message: its reasoning, its text and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.chat.rewriting import calls_as_text
from trainer.datasets.messages import Message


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
