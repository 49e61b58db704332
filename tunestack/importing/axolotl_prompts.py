"""Converts the `type` of one of Axolotl's data sets into an entry's columns and prompt."""

import re
from dataclasses import dataclass, field

from trainer.spec.data import PromptTemplate
from tunestack.importing.tool_config import ToolConfig

_SAME = "prompt", "input", "system", "messages", "tools", "chosen", "rejected", "completion", "label"
FIELDS = {"field_instruction": "prompt", "field_output": "completion"} | {f"field_{p}": p for p in _SAME}
CHAT_TYPES = "chat_template", "chat_template.default", "sharegpt"
# The named types whose columns have no usual names: the prompt, and the answer's column.
NAMED_TYPES = {
    "summarizetldr": ("{article}", "summary"),
    "jeopardy": ("{question}\n\n{category}", "answer"),
    "context_qa.load_v2": ("Context: {context}\nQuestion: {question}", "answer"),
}
_PLACE = re.compile(r"\{\{|\}\}|\{(\w+)\}")


@dataclass
class PromptFormat:
    """The prompt format of one of Axolotl's data sets: how its rows become text."""

    columns: dict[str, str] = field(default_factory=dict)
    prompt: str | None = None
    raw: bool = False
    """Whether the prompt is all that comes before the answer, with no chat template around it."""
    system: str | None = None


def wording(entry: ToolConfig) -> PromptFormat:
    if isinstance(entry.values.get("type"), dict):
        return _user_defined(entry.block("type"))
    kind = entry.take("type", str, "")
    if kind in ("completion", "pretrain"):
        return PromptFormat({"text": entry.take("field", str, entry.take("text_column", str, "text"))})
    if not kind:
        entry.note("type", "is omitted, so Axolotl took the rows for tokenized; here they must hold text")
    elif kind not in CHAT_TYPES:
        why = f"rows are known by their keys and get the chat template, not the wording of '{kind}'"
        entry.leave("type", f"{why}; for wording of your own, set data.prompt")
    if kind in NAMED_TYPES:
        prompt, answer = NAMED_TYPES[kind]
        return PromptFormat({"completion": answer}, prompt)
    return PromptFormat(_columns(entry))


def _columns(fields: ToolConfig) -> dict[str, str]:
    named = {part: fields.maybe(key, str) for key, part in FIELDS.items() if key in fields.values}
    return {part: name for part, name in named.items() if name and name != part}


def _user_defined(fields: ToolConfig) -> PromptFormat:
    key = _format_key(fields)
    columns, system = _columns(fields), fields.maybe("system_prompt", str)
    if not key:
        return PromptFormat(columns, system=system or None)
    text = fields.take(key, str, "")
    try:
        PromptTemplate.parse(text)
    except ValueError as error:
        fields.leave(key, f"it {error}")
        return PromptFormat(columns, system=system or None)
    for other in fields.values.keys() & {"format", "no_input_format"}:
        if fields.take(other, str, "") != text:
            fields.leave(other, f"every row gets the wording of {key}, whether it has an input or not")
    asks = "prompt" if key == "prompt_format" else "instruction"
    places = {asks: f"{{{columns.pop('prompt', asks)}}}", "input": f"{{{columns.pop('input', 'input')}}}"}
    if column := columns.pop("system", None):
        places["system"] = f"{{{column}}}"
    elif system:
        places["system"] = system.replace("{", "{{").replace("}", "}}")
    if "system" in places and key != "prompt_format":
        text = fields.take("system_format", str, "{system}") + text
    return PromptFormat(columns, _PLACE.sub(lambda place: places.get(place[1], place[0]), text), raw=True)


def _format_key(fields: ToolConfig) -> str | None:
    """Returns the key of the format that the rows get. Axolotl has another for rows without an input."""
    given = fields.values
    has_input = "field_input" in given or "{input}" in str(given.get("format"))
    keys = ["prompt_format", *([] if has_input else ["no_input_format"]), "format"]
    return next((key for key in keys if given.get(key)), None)
