"""The same conversation, in terms that a stricter or simpler template can write."""

import json
from itertools import count
from typing import Any

Message = dict[str, Any]


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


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
    """Turns in a row from one speaker become one."""
    result: list[Message] = []
    for message in messages:
        last = result[-1] if result else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            result[-1] = {**message, "content": f"{last['content']}\n\n{message['content']}"}
        else:
            result.append(message)
    return result


def calls_numbered(messages: list[Message]) -> list[Message]:
    """Calls and their results get ids of nine letters and digits, the only kind that Mistral takes."""
    ids = (f"call{number:05}" for number in count(1))
    unanswered: list[tuple[str | None, Message]] = []
    result = []
    for message in messages:
        if "tool_calls" in message:
            unanswered = [(call.get("id"), {**call, "id": next(ids)}) for call in message["tool_calls"]]
            message = {**message, "tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            index = next(
                (i for i, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0
            )
            _, call = unanswered.pop(index)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        result.append(message)
    return result
