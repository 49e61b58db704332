"""Converts a row's chat turns and tools, however they are written, to the form that templates take."""

import re
from typing import Any

from trainer.datasets import instructions
from trainer.datasets.instructions import RowRemarks
from trainer.datasets.json_records import SpeltNumber, parse
from trainer.datasets.messages import Arguments, Message, to_json
from trainer.datasets.rows import MAX_ROW_CHARACTERS, TOO_LONG, BrokenRow, Row, column_name, keys_found

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(
        ("tool", "observation", "function", "ipython", "function_response", "tool_response"), "tool"
    ),
}
MAX_TURNS = 10_000
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
KEPT_KEYS = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
LOOKS_LIKE_TURNS = re.compile(
    rf"""(?=\s*\[?\s*\{{).*?(["'])(?:{"|".join(ROLE_KEYS)})\1\s*:\s*\1(?:{"|".join(ROLES)})\1""", re.I | re.S
)


def as_text(value: Any, what: str) -> str:
    """Returns the text of a string, of a number as it was written, or of a list of text parts."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise BrokenRow(TOO_LONG)
        return value
    if isinstance(value, BrokenRow):
        raise BrokenRow(f"{what} {value}")
    if value is None or value != value:  # pandas writes a missing cell as NaN
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list) and (len(value) < 2 or all(isinstance(part, dict) for part in value)):
        return "".join(_part(part, what) for part in value)
    if isinstance(value, list | dict | bytes):
        found = f"an object ({keys_found(value)})" if isinstance(value, dict) else f"a {type(value).__name__}"
        raise BrokenRow(f"{what} must be text, but is {found}")
    return value.spelling if isinstance(value, SpeltNumber) else str(value)


def as_list(value: Any, what: str) -> list[Any]:
    """Returns the value as a list, which a table's cell holds as JSON text."""
    if isinstance(value, str):
        value = _json(value, what) if value.strip() else []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise BrokenRow(f"{what} must be a list")
    return value


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(column_name(key) in ROLE_KEYS for key in first)


def turns_in_text(value: Any, what: str) -> list[Message] | None:
    """Returns the turns that a cell holds as JSON text. Any other JSON is text to train on."""
    if not (isinstance(value, str) and LOOKS_LIKE_TURNS.match(value)):
        return None
    try:
        written = as_list(value, what)
    except BrokenRow as error:
        if re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["'].*\]\s*$""", value, re.S):
            raise BrokenRow(f"{error}; it looks like turns, which a cell must hold as JSON") from None
        return None
    said = {*CONTENT_KEYS, "tool_calls"}
    whole = all(is_turns([each]) and said & {column_name(key) for key in each} for each in written)
    return as_turns(written, what) if whole else None


def as_turns(value: Any, what: str, remarks: RowRemarks | None = None) -> list[Message]:
    turns: list[Message] = []
    for number, written in enumerate(as_list(value, what), 1):
        where = f"turn {number} of {what}"
        if number > MAX_TURNS:
            raise BrokenRow(f"{what} has more than the limit of {MAX_TURNS:,} turns; split it")
        if isinstance(written, str) and written.startswith("{"):  # Parquet's JSON type
            written = _json(written, where)
        if isinstance(written, list) and len(written) == 2:  # Alpaca's history
            turns += [turn("user", as_text(written[0], where)), turn("assistant", as_text(written[1], where))]
        elif isinstance(written, dict):
            keys = {column_name(k): v for k, v in written.items() if v is not None}
            turns.append(_turn(keys, where, remarks or RowRemarks()))
        else:
            raise BrokenRow(f"{where} must be an object with a role and content")
    return turns


def as_tools(value: Any, what: str) -> list[Row]:
    tools = [_json(tool, what) if isinstance(tool, str) else tool for tool in as_list(value, what)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BrokenRow(f"{what} must be a list of JSON schemas")
    if not all(isinstance(tool.get("function", {}), dict) for tool in tools):
        raise BrokenRow(f"{what} has a tool whose 'function' isn't a JSON schema")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _turn(written: Row, where: str, remarks: RowRemarks) -> Message:
    name = next((written[key] for key in ROLE_KEYS if key in written), None)
    content = next((written[key] for key in CONTENT_KEYS if key in written), None)
    calls = written.get("tool_calls") or written.get("function_call")
    if name is None or (content is None and not calls):
        raise BrokenRow(f"{where} needs role and content, or from and value ({keys_found(written)})")
    role = ROLES.get(column_name(str(name)).replace("-", "_"))
    if role is None:
        raise BrokenRow(f"{where} has the role {str(name)[:40]!r}; use system, user, assistant or tool")
    if role == "call":
        role, content, calls = "assistant", "", content
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = to_json(content)
    message = turn(role, as_text(content, where))
    message.update({key: as_text(written[key], where) for key in KEPT_KEYS if key in written})
    if calls:
        message["tool_calls"] = [_call(call, where) for call in as_list(calls, f"the tool call in {where}")]
    if len(written) > 2:
        taken = [next((key for key in keys if key in written), "") for keys in (ROLE_KEYS, CONTENT_KEYS)]
        taken += [*KEPT_KEYS, "tool_calls" if written.get("tool_calls") else "function_call"]
        if "name" in written and role != "tool":
            taken.remove("name")  # few templates write a speaker's name
        rest = {key: value for key, value in written.items() if key not in taken}
        if instructions.of_turn(rest, role, where, remarks):
            message["weight"] = 0
    return message


def _call(written: Any, where: str) -> Row:
    function = (written.get("function") or written) if isinstance(written, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenRow(f"the tool call in {where} needs a name and arguments")
    arguments: Any = next(filter(None, map(function.get, ARGUMENT_KEYS)), {})
    unknown = [key for key, value in function.items() if value and key not in ("name", "id", "type", "index")]
    if unknown and not function.keys() & ARGUMENT_KEYS:
        raise BrokenRow(f"the tool call in {where} has no 'arguments' ({keys_found(function)})")
    if isinstance(spelling := arguments, str):
        arguments = _json(spelling, f"the tool call's arguments in {where}")
        if isinstance(arguments, dict):
            arguments = Arguments(arguments)
            arguments.spelling = spelling
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": written["id"], **call} if written.get("id") else call


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content)


def _part(part: Any, what: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, what)
    text = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)
    kind = str(part.get("type") or "text")
    thought = kind in ("reasoning", "thinking") or part.get("thought") is True
    if thought and text is not None:
        return f"<think>\n{as_text(text, what)}\n</think>\n\n"
    if text is None or not kind.endswith("text"):
        raise BrokenRow(
            f"{what} has a part of type {kind[:40]!r} ({keys_found(part)}); only text is trained on"
        )
    return as_text(text, what)


def _json(text: str, what: str) -> Any:
    try:
        return parse(text)
    except BrokenRow as error:
        raise BrokenRow(f"{what}: {error}") from None
