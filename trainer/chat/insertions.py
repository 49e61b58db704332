"""Keeps text that a template would drop, by rendering a placeholder and filling it afterwards."""

import re
from collections.abc import Callable

from trainer.chat import reasoning
from trainer.chat.reasoning import CLOSE, INSERTED, KEYS, OPEN
from trainer.datasets.messages import Message

Render = Callable[[list[Message]], str]

REASONING_SLOT = "QzThinkSlotQz"
TAG_SLOT = "QzTagSlotQz"
TEXT_SLOT = r"QzTextSlot(\d+)Qz"


def last_reasoning(render: Render, messages: list[Message]) -> str:
    """The last turn's reasoning takes the place of the template's empty block."""
    if not messages or INSERTED not in (last := messages[-1]):
        return render(messages)
    rest = {key: value for key, value in last.items() if key not in KEYS}
    text = render([*messages[:-1], rest | {"content": REASONING_SLOT + last["content"]}])
    frames, why = last[INSERTED]
    opening, closing = (re.escape(frame.strip()) for frame in frames)
    empty_block = rf"(?:{OPEN}\s*)?{CLOSE}\s*|{opening}\s*{closing}\s*"
    return re.sub(rf"(?:{empty_block})?{REASONING_SLOT}", lambda _: why.join(frames), text)


def closing_tags(render: Render, messages: list[Message]) -> str:
    """A template takes any `</think>` for the end of reasoning, even one that the answer speaks of."""

    def hidden(message: Message) -> Message:
        answer = reasoning.split(message)[1]
        return message | {
            "content": message["content"].removesuffix(answer) + answer.replace(CLOSE, TAG_SLOT)
        }

    return render([hidden(message) for message in messages]).replace(TAG_SLOT, CLOSE)


def text_before_calls(opening: str, render: Render, messages: list[Message]) -> str:
    """What the assistant says beside its calls goes before `opening`, the template's start of a call."""

    def slotted(index: int, message: Message) -> Message:
        if "tool_calls" not in message or not message["content"].strip():
            return message
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"QzTextSlot{index}Qz{first['function']['name']}"}
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}

    gap = "" if opening.startswith(("<", "[")) else "\n\n"
    text = render([slotted(index, message) for index, message in enumerate(messages)])
    text = re.sub(
        re.escape(opening) + TEXT_SLOT, lambda slot: messages[int(slot[1])]["content"] + gap + opening, text
    )
    return re.sub(TEXT_SLOT, "", text)
