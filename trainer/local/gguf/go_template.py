"""Writes a `TemplateLayout` in Go's template language, over the fields that Ollama gives a template."""

import json
from typing import Any

from trainer.chat import Message
from trainer.local.gguf.layout import END, START, SYSTEM, TOOLS, TemplateLayout

TRIMMED = """\
{{- define "trimmed" }}{{ $text := . }}
{{- range len $text }}{{ if eq (slice $text 0 1) " " "\\n" "\\t" "\\r" }}{{ $text = slice $text 1 }}
{{- else }}{{ break }}{{ end }}{{ end }}
{{- range len $text }}{{ $end := len (slice $text 1) }}
{{- if eq (slice $text $end) " " "\\n" "\\t" "\\r" }}{{ $text = slice $text 0 $end }}{{ else }}{{ break }}{{ end }}
{{- end }}{{ $text }}{{ end }}"""  # noqa: E501
# Ollama's own `json` leaves out the spaces that transformers writes, and escapes < and >.
JSON = """\
{{- define "json" }}{{ $type := printf "%T" . }}
{{- if eq $type "string" }}{{ printf "%q" . }}
{{- else if eq $type "[]interface {}" "[]string" }}[
{{- range $i, $item := . }}{{ if $i }}, {{ end }}{{ template "json" $item }}{{ end }}]
{{- else if eq $type "map[string]interface {}" "template.templateArgs" }}{{ "{" }}{{ $comma := "" }}
{{- range $key, $item := . }}{{ $comma }}{{ $comma = ", " }}{{ printf "%q: " $key }}{{ template "json" $item }}
{{- end }}{{ "}" }}
{{- else }}{{ json . }}{{ end }}{{ end }}"""  # noqa: E501
# What Ollama keeps of a parameter's schema, in its order, and what it calls each.
PROPERTY = {
    "anyOf": "AnyOf",
    "type": "Type",
    "items": "Items",
    "description": "Description",
    "enum": "Enum",
    "properties": "Properties",
    "required": "Required",
}


def go_template(layout: TemplateLayout, tools: list[Message]) -> str:
    """`tools` are written word for word, since Ollama reorders a schema and drops parts of it."""
    lines = [TRIMMED] if "trimmed" in layout.forms.values() else []
    if layout.tool_format:
        lines += [JSON, *_tool(layout, tools)]
    lines += _tags(layout)
    lines += ["{{- if .Tools }}", *_opening(layout, True), "{{- else }}"] if layout.tool_format else []
    lines += _opening(layout, False)
    lines += ["{{- end }}"] if layout.tool_format else []
    lines.append(f'{{{{- $last := "{START}" }}}}')
    if layout.has("thinking"):
        lines.append("{{- $asked := 0 }}{{ range $i, $turn := .Messages }}")
        lines.append('{{- if eq $turn.Role "user" }}{{ $asked = $i }}{{ end }}{{ end }}')
    lines.append("{{- range $i, $turn := .Messages }}")
    user = _item(layout, "user", ".Content")
    if layout.has("picture"):
        user = "{{ if .Images }}" + _item(layout, "picture", ".Content") + "{{ else }}" + user + "{{ end }}"
    lines.append('{{- if eq .Role "user" }}' + user)
    lines.append('{{- else if eq .Role "assistant" }}')
    if layout.has("thinking"):
        thinking = _item(layout, "thinking", ".Thinking")
        lines.append(f"{{{{- if and .Thinking (gt $i $asked) }}}}{thinking}{{{{ end }}}}")
    if layout.tool_format:
        arguments = literal(layout.before_arguments) + '{{ template "json" .Function.Arguments }}'
        lines += [
            "{{- if or .Content (not .ToolCalls) }}" + _item(layout, "assistant", ".Content") + "{{ end }}",
            f"{{{{- range .ToolCalls }}}}{_item(layout, 'call', '.Function.Name')}{arguments}{{{{ end }}}}",
            f'{{{{- else if eq .Role "tool" }}}}{_item(layout, "tool", ".Content")}',
        ]
    else:
        lines[-1] += _item(layout, "assistant", ".Content")
    return "\n".join([*lines, "{{- end }}{{ end }}" + _gap(layout, END)])


def literal(text: str) -> str:
    return f"{{{{ {_quoted(text)} }}}}" if text else ""


def _quoted(text: str) -> str:
    """Returns a Go string, in which no character means anything to a template or to a Modelfile."""

    def escaped(character: str) -> str:
        if character.isascii() and character.isprintable() and character not in '"\\':
            return character
        return {"\n": "\\n", '"': "\\x22"}.get(character, f"\\U{ord(character):08x}")

    return '"' + "".join(map(escaped, text)) + '"'


def _tags(layout: TemplateLayout) -> list[str]:
    """Ollama parses an answer by the bare text that it finds around these two fields. It is never written."""
    tags = f"{{{{ if .ToolCalls }}}}{layout.call_tag}{{{{ end }}}}" if layout.call_tag else ""
    tags += "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}" if layout.thinks else ""
    return [f"{{{{- if false }}}}{{{{ range .Messages }}}}{tags}{{{{ end }}}}{{{{ end }}}}"] if tags else []


def _opening(layout: TemplateLayout, tools: bool) -> list[str]:
    def written(system: bool) -> str:
        text = ""
        for piece in layout.openings[system, tools]:
            if piece == SYSTEM:
                text += _text(layout, "system", ".System")
            elif piece == TOOLS:
                comma = f"{{{{ if $i }}}}{literal(layout.between_tools)}{{{{ end }}}}"
                text += (
                    f'{{{{ range $i, $tool := .Tools }}}}{comma}{{{{ template "tool" $tool }}}}{{{{ end }}}}'
                )
            else:
                text += literal(piece)
        return text

    return ["{{- if .System }}" + written(True), "{{- else }}" + written(False) + "{{ end }}"]


def _item(layout: TemplateLayout, kind: str, field: str) -> str:
    return f'{_gap(layout, kind)}{_text(layout, kind, field)}{{{{ $last = "{kind}" }}}}'


def _gap(layout: TemplateLayout, kind: str) -> str:
    gaps = {last: text for (last, following), text in layout.gaps.items() if following == kind and text}
    return "".join(
        f'\n{{{{- if eq $last "{last}" }}}}{literal(text)}{{{{ end }}}}' for last, text in gaps.items()
    )


def _text(layout: TemplateLayout, kind: str, field: str) -> str:
    form = layout.forms.get(kind, "plain")
    return f"{{{{ {field} }}}}" if form == "plain" else f'{{{{ template "{form}" {field} }}}}'


def _tool(layout: TemplateLayout, known: list[Message]) -> list[str]:
    lines = ['{{- define "tool" }}{{ $given := json . }}{{ if false }}']
    for given, tool in {_as_ollama_has(tool): tool for tool in known}.items():
        lines.append(f"{{{{- else if eq $given {_quoted(given)} }}}}{literal(layout.tool_text(tool))}")
    return [*lines, "{{- else }}" + _any_tool(layout) + "{{ end }}{{ end }}", _property()]


def _any_tool(layout: TemplateLayout) -> str:
    """Ollama loses the order of the parameters. Most schemas have the required ones first."""
    schema = {"type": "object", "properties": {"<property>": 0}, "required": "<required>"}
    function = {"name": "<name>", "description": "<description>", "parameters": schema}
    text = layout.tool_text({"type": "function", "function": function})
    start, _, rest = text.partition('"<name>"')
    named, _, rest = rest.partition('"<description>"')
    described, _, rest = rest.partition('"<property>": 0')
    listed, _, end = rest.partition('"<required>"')
    closed, _, required = listed.partition(",")
    comma = _quoted("," + (described[len(described.rstrip()) :] or " "))
    one = f'{{{{ $comma }}}}{{{{ $comma = {comma} }}}}{{{{ printf "%q: " $name }}}}'
    one += '{{ template "property" index $schema.Properties $name }}'
    return "\n".join(
        [
            literal(start) + '{{ template "json" .Function.Name }}' + literal(named),
            '{{- template "json" .Function.Description }}' + literal(described),
            '{{- $schema := .Function.Parameters }}{{ $comma := "" }}',
            "{{- range $name := $schema.Required }}" + one + "{{ end }}",
            "{{- range $name, $_ := $schema.Properties }}{{ $optional := true }}",
            "{{- range $schema.Required }}{{ if eq . $name }}{{ $optional = false }}{{ end }}{{ end }}",
            "{{- if $optional }}" + one + "{{ end }}{{ end }}" + literal(closed),
            "{{- if $schema.Required }}" + literal(f",{required}") + '{{ template "json" $schema.Required }}',
            "{{- end }}" + literal(end),
        ]
    )


def _property() -> str:
    lines = ['{{- define "property" }}{{ "{" }}{{ $comma := "" }}']
    for key in "type", "anyOf", "description", "enum", "items", "properties", "required":
        field = f".{PROPERTY[key]}"
        lines.append(f'{{{{- if {field} }}}}{{{{ $comma }}}}{{{{ $comma = ", " }}}}' + literal(f'"{key}": '))
        lines[-1] += f'{{{{ template "json" {field} }}}}{{{{ end }}}}'
    return "\n".join([*lines, '{{- "}" }}{{ end }}'])


def _as_ollama_has(tool: Message) -> str:
    """Returns what Ollama's `json` makes of a tool in a request."""

    def free(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: free(value[key]) for key in sorted(value)}
        if isinstance(value, list):
            return list(map(free, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def parameter(schema: Any) -> Message:
        kept = {key: free(schema[key]) for key in PROPERTY if isinstance(schema, dict) and schema.get(key)}
        if "anyOf" in kept:
            kept["anyOf"] = list(map(parameter, schema["anyOf"]))
        if "properties" in kept:
            kept["properties"] = {name: parameter(each) for name, each in schema["properties"].items()}
        return kept

    function = tool["function"]
    given = function.get("parameters") or {}
    schema = {"type": given.get("type", "")}
    schema |= {key: free(given[key]) for key in ("$defs", "items", "required") if given.get(key)}
    named = given.get("properties")
    schema["properties"] = named and {name: parameter(named[name]) for name in sorted(named)}
    kept = {
        "name": function.get("name"),
        "description": function.get("description", ""),
        "parameters": schema,
    }
    text = json.dumps({"type": "function", "function": kept}, ensure_ascii=False, separators=(",", ":"))
    return text.translate({ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"})
