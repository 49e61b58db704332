"""Reads tool calls in each of the syntaxes that chat templates write.

TRL's response templates cover half of these, and trim or mistype some arguments, so right calls would fail.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

Call = tuple[str, Any]
"""A function's name, and its arguments."""

NAME = r"(?P<name>[^\s<>\[\]{}()\"]+)"
QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
# A string without escapes ends only where an argument, a call or the list of calls could.
UNESCAPED = r"""(?<==)(?P<quote>['"]).*?(?P=quote)(?=, [\w.-]+=|\), [\w.-]+\(|\)?\Z)"""


class UntypedArgument(str):
    """A tool call's argument, from a syntax that writes the string "3" as it writes the number 3."""


def literal(text: str) -> Any:
    """Reads a value in JSON or in Python's notation. Raises ValueError if it is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


@dataclass(frozen=True)
class CallSyntax:
    """One syntax in which models write tool calls, with its parser."""

    pattern: str
    """Matches a call, or a list of calls, with its `body`."""
    read: Callable[[re.Match[str]], list[Call]]
    wrapping: str = ""
    """Matches what stands around the calls, and is no part of the answer's text."""

    def split(self, text: str) -> tuple[str, list[Call]]:
        """Returns the text without its calls, and the calls. A malformed one has its body as arguments."""
        calls: list[Call] = []

        def take(found: re.Match[str]) -> str:
            try:
                calls.extend(self.read(found))
            except ValueError:
                calls.append((found.groupdict().get("name") or "", found["body"]))
            return ""

        text = re.sub(self.pattern, take, text, flags=re.DOTALL)
        return re.sub(self.wrapping, "", text) if calls else text, calls


def _named(found: re.Match[str]) -> list[Call]:
    return [(found["name"], literal(found["body"]))]


def _objects(key: str, found: re.Match[str]) -> list[Call]:
    """Reads an object that has the name, and the arguments under `key`, or a list of such objects."""
    value, calls = literal(found["body"]), []
    for call in value if isinstance(value, list) and value else [value]:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            raise ValueError(call)
        arguments = call.get(key) or {}
        calls.append((call["name"], literal(arguments) if isinstance(arguments, str) else arguments))
    return calls


def _tagged(parameter: str, found: re.Match[str]) -> list[Call]:
    """Reads arguments that each match `parameter`, with its `key`, its `value`, and perhaps `is_string`."""
    if re.sub(parameter, "", found["body"], flags=re.DOTALL).strip():
        raise ValueError(found["body"])
    arguments: dict[str, Any] = {}
    readers: dict[str, Callable[[str], Any]] = {"true": str, "false": literal}
    for each in re.finditer(parameter, found["body"], re.DOTALL):
        read = readers.get(each.groupdict().get("is_string", ""), UntypedArgument)
        arguments[each["key"]] = read(each["value"])
    return [(found["name"], arguments)]


def _gemma(found: re.Match[str]) -> list[Call]:
    """Reads JSON whose keys are bare, and whose strings stand between special tokens."""
    pieces = found["body"].split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    for index in range(0, len(pieces), 2):
        keyed = re.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda key: f"{json.dumps(key[1])}:", pieces[index])
        pieces[index] = re.sub(r"(?<=[:,\[])None\b", "null", keyed)
    return [(found["name"], literal("".join(pieces)))]


def _python(string: str, found: re.Match[str]) -> list[Call]:
    """Reads `name(key=value)`. Python's own parser refuses `get-time` as a name, and `from` as a key."""
    call = re.compile(rf"(?P<name>[\w.-]+)\((?P<body>(?>{string}|[^()])*)\),?\s*", re.DOTALL)
    argument = re.compile(rf"(?s)(?P<key>[\w.-]+)=(?P<value>(?>{string}|[^=])+?)(?:,\s*(?=[\w.-]+=)|\Z)")
    calls = []
    for each in _consecutive(call, found["body"].strip()):
        arguments = {}
        for given in _consecutive(argument, each["body"]):
            value = given["value"]
            is_verbatim = string != QUOTED and value[0] == value[-1] and value[0] in "'\""
            arguments[given["key"]] = value[1:-1] if is_verbatim else literal(value)
        calls.append((each["name"], arguments))
    return calls


def _consecutive(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Returns the matches that the text consists of. Raises ValueError if it has anything else."""
    matches, at = [], 0
    while at < len(text):
        if not (found := pattern.match(text, at)):
            raise ValueError(text)
        matches.append(found)
        at = found.end()
    return matches


def _deepseek(text: str) -> str:
    return text.replace("!", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


TAGGED = CallSyntax(r"<tool_call>(?P<body>.*?)</tool_call>", partial(_objects, "arguments"))
"""Qwen's, and ours for a template that has none."""

_LIQUID = r"<\|tool_call_start\|>\[(?P<body>.*?)\]<\|tool_call_end\|>"
SYNTAXES = (
    TAGGED,
    CallSyntax(  # Qwen 3.5, Qwen Coder, Nemotron
        rf"<tool_call>\s*<function={NAME}>(?P<body>.*?)</function>\s*</tool_call>",
        partial(_tagged, r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    CallSyntax(  # GLM, Laguna
        rf"<tool_call>{NAME}(?=\s*<(?:arg_key|/tool_call)>)(?P<body>.*?)</tool_call>",
        partial(_tagged, r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    CallSyntax(  # Llama 3
        r'(?P<body>\{\s*(?:"type": "function",\s*)?"name": "[^"]+",\s*"parameters":.*\})\s*\Z',
        partial(_objects, "parameters"),
    ),
    CallSyntax(  # gpt-oss, which itself puts the channel before the recipient
        rf"(?:<\|channel\|>\w+ )?to=(?:functions\.)?{NAME}(?:<\|channel\|>\w+)?"
        r" ?(?:<\|constrain\|>)?\w*<\|message\|>(?P<body>.*)",
        _named,
        r"<\|channel\|>commentary<\|message\|>",
    ),
    CallSyntax(rf"<\|tool_call>call:{NAME}(?P<body>.*?)<tool_call\|>", _gemma),
    CallSyntax(  # DeepSeek V3 and R1 have a type and a fence, and V3.1 has neither
        _deepseek(rf"<!tool~call~begin!>(?:function<!tool~sep!>)?{NAME}(?:\n```json|<!tool~sep!>)")
        + _deepseek(r"(?P<body>.*?)(?:```)?<!tool~call~end!>"),
        _named,
        _deepseek(r"<!tool~calls~(?:begin|end)!>"),
    ),
    CallSyntax(  # DeepSeek V4
        _deepseek(rf'<!DSML! ?invoke name="{NAME}">(?P<body>.*?)</!DSML! ?invoke>'),
        partial(
            _tagged,
            _deepseek(r'<!DSML! ?parameter name="(?P<key>[^"]+)" string="(?P<is_string>\w+)">')
            + _deepseek(r"(?P<value>.*?)</!DSML! ?parameter>"),
        ),
        _deepseek(r"</?!DSML! ?\w*calls>"),
    ),
    CallSyntax(rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\]\w+)?\[ARGS\](?P<body>.*?)(?=\[TOOL_CALLS\]|\Z)", _named),
    CallSyntax(r"\[TOOL_CALLS\](?P<body>.*)", partial(_objects, "arguments")),  # Mistral's earlier one
    CallSyntax(_LIQUID, partial(_python, QUOTED)),
    CallSyntax(_LIQUID, partial(_python, f"{UNESCAPED}|{QUOTED}")),
    CallSyntax(r"<function_calls>(?P<body>.*?)</function_calls>", partial(_python, QUOTED)),  # Olmo
    CallSyntax(  # Muse
        rf'<atem:invoke name="{NAME}">(?P<body>.*?)</atem:invoke>',
        partial(_tagged, r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>'),
        r"</?atem:function_calls>|to=[^\s<]+<\|message\|>",
    ),
    CallSyntax(  # Inkling
        r"[\w.-]*<\|content_invoke_tool_json\|>(?P<body>[^\n]*?)(?:<\|end_message\|>|\n)",
        partial(_objects, "args"),
        r"<\|message_model\|>",
    ),
)
