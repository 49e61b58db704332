"""Writes docs/reference/keys.md from the types of the two files and the accepted TRL arguments."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from stacks.config.schemas import FILES
from trainer.spec.trl import ACCEPTED

PAGE = Path(__file__).parents[1] / "docs/reference/keys.md"
WORDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "block"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TRL_INTRO = "An experiment's `trl` block takes these arguments of TRL's config for its task, and no others."


def kind(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(kind, schema["anyOf"]))
    if "$ref" in schema:
        return WORDS["object"]
    if "enum" in schema:
        return ", ".join(f"`{str(value).lower()}`" for value in schema["enum"])
    if schema.get("type") == "array":
        return f"list of {kind(schema['items'])}"
    bounds = [
        f"{sign} {schema[name]:,.10g}"
        for name, sign in BOUNDS.items()
        if name in schema and schema[name] < 1e9
    ]
    word = schema.get("type", "any")
    return " ".join([WORDS.get(word, word), *bounds])


def rows(block: dict[str, Any], definitions: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, field in block["properties"].items():
        (schema, *_) = field.get("anyOf", [field])
        key, meaning = f"{prefix}{name}", " ".join(field.get("description", "").split()).replace("|", r"\|")
        values = schema.get("additionalProperties")
        inner = values if isinstance(values, dict) and "$ref" in values else schema
        inner_block = definitions[inner["$ref"].rpartition("/")[2]] if "$ref" in inner else None
        default = field.get("default")
        shown = (
            "" if inner_block or default in (None, []) else f"`{json.dumps(default).replace(chr(34), '')}`"
        )
        shown = "required" if name in block.get("required", ()) else shown
        if meaning or not inner_block:
            yield f"| `{key}` | {'block' if inner_block else kind(schema)} | {shown} | {meaning} |"
        if inner_block:
            yield from rows(inner_block, definitions, f"{key}." if inner is schema else f"{key}.NAME.")


def trl_rows() -> Iterator[str]:
    """Yields a row for each argument, or several if its type differs from task to task."""
    tasks: dict[tuple[str, str], list[str]] = {}
    for task, arguments in ACCEPTED.items():
        for name, annotation in arguments.items():
            tasks.setdefault((name, kind(TypeAdapter(annotation).json_schema())), []).append(task)
    for (name, takes), names in sorted(tasks.items(), key=lambda row: row[0][0]):
        shown = "all" if len(names) == len(ACCEPTED) else ", ".join(names)
        yield f"| `trl.{name}` | {shown} | {takes} |"


def page() -> str:
    lines = ["# Keys", "", "Every key of the two files. `python scripts/reference.py` writes this page."]
    for name, section in FILES.items():
        schema = section.model_json_schema()
        lines += ["", f"## {name}s/NAME.yaml", "", "| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
        lines += rows(schema, schema["$defs"])
    lines += [
        "",
        "## TRL arguments",
        "",
        TRL_INTRO,
        "",
        "| Key | Tasks | Takes |",
        "|---|---|---|",
        *trl_rows(),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
