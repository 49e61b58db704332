"""Sets keys in a YAML file by changing only their own text, so that its comments and its layout stay."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from stacks.config.document import Document, Keys, with_value
from trainer.errors import BadInput, Problem


def with_keys(source: bytes, file: str, block: Keys, values: Mapping[str, str]) -> bytes:
    """Returns the file with these keys set in a block, which is added if it is missing."""
    encoding = yaml.reader.Reader(source).encoding
    assert encoding, "of bytes"
    text, expected = source.decode(encoding), Document.parse(source, file).values
    for key, value in values.items():
        text, expected = _with_key(text, (*block, key), value), with_value(expected, (*block, key), value)
    try:
        edited = Document.parse(text, file)
    except BadInput:
        edited = Document(file)
    if edited.problems or edited.values != expected:
        message = "is shared through an anchor or an alias, so it can't be changed alone; write it out"
        raise BadInput(Problem(message, ".".join(block), file))
    return text.encode(encoding)


def _with_key(text: str, keys: Keys, value: str) -> str:
    node: Any = yaml.compose(text, yaml.BaseLoader)
    newline = "\r\n" if "\r\n" in text else "\n"
    for depth, key in enumerate(keys):
        if not (entry := next((pair for pair in node.value if pair[0].value == key), None)):
            return _appended(text, node, keys[depth:], value, newline)
        (name, child), rest = entry, keys[depth + 1 :]
        if isinstance(child, yaml.MappingNode) and rest:
            node = child
            continue
        start, end = child.start_mark.index, child.end_mark.index
        if rest and not node.flow_style:  # a block that has no keys yet
            text = text[:start].rstrip(" ") + text[end:] if start < end else text
            lines = _block(rest, value, name.start_mark.column + 2, newline)
            return _after_line(text, name.end_mark.index, lines)
        return f"{text[:start]}{' ' if text[start - 1] == ':' else ''}{_flow(rest, value)}{text[end:]}"
    raise AssertionError("the last key's value is replaced")


def _appended(text: str, mapping: Any, keys: Keys, value: str, newline: str) -> str:
    last_index = mapping.end_mark.index - 1 if mapping.flow_style else mapping.end_mark.index
    tokens = yaml.scan(text, yaml.BaseLoader)
    last = [each for each in tokens if each.start_mark.index < each.end_mark.index <= last_index][-1]
    at = last.end_mark.index
    if mapping.flow_style:
        comma = {yaml.FlowMappingStartToken: "", yaml.FlowEntryToken: " "}.get(type(last), ", ")
        return f"{text[:at]}{comma}{keys[0]}: {_flow(keys[1:], value)}{text[at:]}"
    return _after_line(text, at - 1, _block(keys, value, mapping.value[0][0].start_mark.column, newline))


def _after_line(text: str, index: int, lines: str) -> str:
    ending = re.compile(r"(?<!\r)\n|\r\n|\Z").search(text, index - (text[index - 1 : index + 1] == "\r\n"))
    assert ending
    return text[: ending.start()] + lines + text[ending.start() :]


def _block(keys: Keys, value: str, column: int, newline: str) -> str:
    lines = [f"{newline}{' ' * (column + 2 * depth)}{_scalar(key)}:" for depth, key in enumerate(keys)]
    return f"{''.join(lines)} {_scalar(value)}"


def _flow(keys: Keys, value: str) -> str:
    return f"{{{_scalar(keys[0])}: {_flow(keys[1:], value)}}}" if keys else _scalar(value)


def _scalar(text: str) -> str:
    return text if re.fullmatch(r"\w[\w./@-]*", text) and text.lower() != "null" else json.dumps(text)
