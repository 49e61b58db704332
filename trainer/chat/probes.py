"""Holds test turns with unmistakable words, which show what a template does with each."""

import re

from trainer.datasets.messages import Message

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # how templates spell the tokens that frame a turn's parts
MARK = "QzMarkQz"
ASK: Message = {"role": "user", "content": "QzAskQz"}
REPLY: Message = {"role": "assistant", "content": "QzReplyQz"}
MARKED: Message = {"role": "assistant", "content": MARK}
CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": MARK}}}
NAME = "QzNameQz"
NAMED_CALL = CALL | {"function": {"name": NAME, "arguments": {"x": MARK}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "QzResultQz"}
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOL_MARK = "QzToolQz"
TOOL = {"type": "function", "function": {"name": "f", "description": TOOL_MARK, "parameters": SCHEMA}}
