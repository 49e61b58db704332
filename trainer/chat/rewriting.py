"""Rewrites a conversation for a stricter or simpler template, or fills in afterwards what it drops."""

import re
from collections.abc import Callable
from itertools import count, pairwise
from typing import Any

from trainer.chat.reasoning import INSERTED
from trainer.datasets.messages import (
    CLOSE,
    OPEN,
    REASONING_KEYS,
    Arguments,
    Message,
    split_reasoning,
    to_json,
)

Render = Callable[[list[Message]], str]
REASONING_SLOT = "QzThinkSlotQz"
TAG_SLOT = "QzTagSlotQz"
TEXT_SLOT = r"QzTextSlot(\d+)Qz"


def system_in_user_turn(messages: list[Message]) -> list[Message]:
    if not any(message["role"] == "system" for message in messages):
        return messages
    return merged([{**m, "role": "user"} if m["role"] == "system" else m for m in messages])


def tools_in_system_turn(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    listing = "\n".join(["You can call these tools:", *(to_json(tool["function"]) for tool in tools)])
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def calls_as_text(messages: list[Message]) -> list[Message]:
    def rewritten(message: Message) -> Message:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        calls = [
            f"<tool_call>\n{to_json(c['function'])}\n</tool_call>" for c in message.get("tool_calls", ())
        ]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    return [rewritten(message) for message in messages]


def merged(messages: list[Message]) -> list[Message]:
    """Joins consecutive turns of one speaker."""
    result: list[Message] = []
    for message in messages:
        last = result[-1] if result else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            result[-1] = {**message, "content": f"{last['content']}\n\n{message['content']}"}
        else:
            result.append(message)
    return result


def later_system_in_user_turn(messages: list[Message]) -> list[Message]:
    """Joins the opening system turns, and makes any later one the user's."""
    opening = next((index for index, m in enumerate(messages) if m["role"] != "system"), len(messages))
    return merged(messages[:opening]) + system_in_user_turn(messages[opening:])


def owners(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """Maps each result's index to the turn and number of its call: by id, by name, or else by order."""
    found = {}
    unanswered: dict[tuple[int, int], Message] = {}
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            if "tool_calls" not in messages[index - 1]:
                unanswered = {}
            unanswered |= {(index, number): call for number, call in enumerate(message["tool_calls"])}
        elif message["role"] == "tool" and unanswered:
            fitting = [at for at, call in unanswered.items() if call.get("id") == message.get("tool_call_id")]
            fitting = fitting or list(unanswered)
            named = [at for at in fitting if unanswered[at]["function"]["name"] == message.get("name")]
            found[index] = (named or fitting)[0]
            del unanswered[found[index]]
    return found


def calls_numbered(messages: list[Message]) -> list[Message]:
    """Gives results their calls' names, and both ids of nine characters, as Mistral demands."""
    ids = (f"call{number:05}" for number in count(1))
    answered = owners(messages)
    result: list[Message] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            message = {**message, "tool_calls": [{**call, "id": next(ids)} for call in message["tool_calls"]]}
        elif index in answered:
            call = result[answered[index][0]]["tool_calls"][answered[index][1]]
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        result.append(message)
    return result


def results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts consecutive results into the order of their calls."""
    answered, start, keys = owners(messages), 0, []
    for index in range(len(messages)):
        start = start if index in answered and index - 1 in answered else index
        keys.append((start, answered.get(index, (0, 0))))
    return [messages[index] for index in sorted(range(len(messages)), key=keys.__getitem__)]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, followed by its result. That needs a result for each."""
    results = {owner: index for index, owner in owners(messages).items()}
    moved: set[int] = set()
    result = []
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if calls and all((index, number) in results for number in range(len(calls))):
            for number, call in enumerate(calls):
                result += [
                    _calling(message, [call]) if number else message | {"tool_calls": [call]},
                    messages[results[index, number]],
                ]
                moved.add(results[index, number])
        elif index not in moved:
            result.append(message)
    return result


def calls_in_one_turn(messages: list[Message]) -> list[Message]:
    """Makes parallel calls of consecutive ones that have no text or result between them."""
    result = messages[:1]
    for before, message in pairwise(messages):
        if "tool_calls" in before and message == _calling(before, message.get("tool_calls")):
            result[-1] = result[-1] | {"tool_calls": result[-1]["tool_calls"] + message["tool_calls"]}
        else:
            result.append(message)
    return result


def text_before_calls(messages: list[Message]) -> list[Message]:
    """Makes what the assistant says beside its calls a turn of its own."""
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            said = {key: value for key, value in message.items() if key != "tool_calls"}
            result += [said, _calling(message, message["tool_calls"])]
        else:
            result.append(message)
    return result


def results_as_text(messages: list[Message]) -> list[Message]:
    """Writes results as text, for a row whose calls are only part of the assistant's text."""
    return messages if any("tool_calls" in message for message in messages) else calls_as_text(messages)


def in_dialect(message: Message, arguments_as_text: bool, without_content: bool) -> Message:
    """Converts a turn's calls for a template that takes them in another form than transformers' own."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if arguments_as_text and not isinstance(arguments, str):
            arguments = arguments.spelling if isinstance(arguments, Arguments) else to_json(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    content = message["content"] or None if without_content else message["content"]
    return message | {"content": content, "tool_calls": calls}


def _calling(like: Message, calls: Any) -> Message:
    mask = {"weight": 0} if like.get("weight") == 0 else {}
    return {"role": "assistant", "content": "", "tool_calls": calls, **mask}


def last_reasoning(render: Render, messages: list[Message]) -> str:
    """The last turn's reasoning takes the place of the template's empty block."""
    if not messages or INSERTED not in (last := messages[-1]):
        return render(messages)
    rest = {key: value for key, value in last.items() if key not in REASONING_KEYS}
    text = render([*messages[:-1], rest | {"content": REASONING_SLOT + last["content"]}])
    frames, why = last[INSERTED]
    opening, closing = (re.escape(frame.strip()) for frame in frames)
    empty_block = rf"(?:{OPEN}\s*)?{CLOSE}\s*|{opening}\s*{closing}\s*"
    return re.sub(rf"(?:{empty_block})?{REASONING_SLOT}", lambda _: why.join(frames), text)


def closing_tags(render: Render, messages: list[Message]) -> str:
    """A template takes any `</think>` for the end of reasoning, even one that the answer speaks of."""

    def hidden(message: Message) -> Message:
        answer = split_reasoning(message)[1]
        return message | {
            "content": message["content"].removesuffix(answer) + answer.replace(CLOSE, TAG_SLOT)
        }

    return render([hidden(message) for message in messages]).replace(TAG_SLOT, CLOSE)


def text_inserted(opening: str, render: Render, messages: list[Message]) -> str:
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
