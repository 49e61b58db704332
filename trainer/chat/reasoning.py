"""Moves an assistant's reasoning between a key of its own and <think> tags, as a template needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.chat.probes import ASK, CALLING, MARK, MARKER, REPLY
from trainer.datasets.messages import CLOSE, OPEN, REASONING_KEYS, Message, split_reasoning

TAGS = f"{OPEN}\n", f"\n{CLOSE}\n\n"
WHY = "QzWhyQz"

INSERTED = "inserted_reasoning"  # the key of reasoning and its frames, where the template won't write them


@dataclass(frozen=True)
class ReasoningStyle:
    """The form in which a chat template takes an assistant's reasoning: in a key, in tags or not at all."""

    takes_key: bool
    takes_tags: bool
    around_calls: tuple[str, str] | None
    """What it writes around the reasoning of a turn with tool calls, if it takes the key only there."""
    switch: dict[str, Any]
    """The template's arguments without which it leaves reasoning out."""

    @classmethod
    def of(cls, render: Callable[[Message, dict[str, Any]], str]) -> ReasoningStyle:
        """Probes the template. `render` writes a question and this answer, with these further arguments."""

        def reply(message: Message, switch: dict[str, Any]) -> str:
            return render(message, switch).rpartition(ASK["content"])[2]

        why = dict.fromkeys(REASONING_KEYS, WHY)
        switches: list[dict[str, Any]] = [{}, {"enable_thinking": True}, {"thinking": True}]
        switch = next((each for each in switches if WHY in reply(REPLY | why, each)), {})
        keyed = reply(REPLY | why, switch)
        tagged = reply(REPLY | {"content": WHY.join(TAGS) + REPLY["content"]}, switch)
        if WHY in keyed:
            return cls(True, "".join(keyed.split()) == "".join(tagged.split()), None, switch)
        before, found, after = reply(CALLING | why, {}).partition(MARK)[0].partition(WHY)
        plain = reply(CALLING, {}).partition(MARK)[0]
        for start in range(len(plain) + 1 if found else 0):
            if before.startswith(plain[:start]) and after.endswith(plain[start:]):
                around = before[start:], after.removesuffix(plain[start:])
                if "".join(around).strip():
                    return cls(False, False, around, {})
                return cls._filling(before, after)
        return cls(False, WHY in tagged and tagged.count(CLOSE) == 1, None, {})

    @classmethod
    def _filling(cls, before: str, after: str) -> ReasoningStyle:
        """For a template that writes this around reasoning, and an empty block in a turn without any."""
        opening, closing = list(MARKER.finditer(before)), MARKER.search(after)
        if not (opening and closing):
            return cls(False, False, None, {})
        return cls(False, False, (before[opening[-1].start() :], after[: closing.end()]), {})

    def restated(self, message: Message, last: bool) -> Message:
        """Returns the turn with its reasoning where the template looks for it. `last`: no turn follows."""
        why, answer = split_reasoning(message)
        if not why:
            return message
        rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        in_tags = not any(message.get(key, "").strip() for key in REASONING_KEYS)
        keyed = rest | dict.fromkeys(REASONING_KEYS, why) | {"content": answer}
        if last and not (self.takes_key or self.takes_tags or (self.around_calls and "tool_calls" in rest)):
            return keyed | {INSERTED: (self.around_calls or TAGS, why)}
        if not (self.takes_key or self.around_calls):
            return rest if in_tags else rest | {"content": why.join(TAGS) + answer}
        if in_tags:
            return rest if self.takes_tags else keyed
        only_in_keys = answer == message["content"] and any(
            why == message.get(k, "").strip() for k in REASONING_KEYS
        )
        return message if only_in_keys else keyed
