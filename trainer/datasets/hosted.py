"""Converts the row formats of hosted tuning services (Vertex AI, OpenAI) to the usual ones."""

from collections.abc import Collection
from typing import Any

from trainer.datasets.rows import BrokenRow, Row, column_name, keys_found
from trainer.datasets.turns import as_list

KEYS = {"contents", "preferred_output"}
"""A row with neither key is in none of these formats."""
PART_KINDS = {"text", "functioncall", "functionresponse", "filedata", "inlinedata", "executablecode"}
OPENAI_SIDES = {"preferred_output": "chosen", "non_preferred_output": "rejected"}


def usual_row(record: Row, named: Collection[str]) -> Row:
    """Converts a row. Columns that `data.columns` names keep their names."""

    def renamed(row: Row, names: dict[str, str]) -> Row:
        return {k if column_name(k) in named else names.get(k, k): value for k, value in row.items()}

    if OPENAI_SIDES.keys() <= record.keys() and isinstance(asked := record.get("input"), dict):
        rest = {key: value for key, value in record.items() if key != "input"}
        asked = {"input" if key == "messages" and "input" in named else key: v for key, v in asked.items()}
        return renamed(rest | asked, OPENAI_SIDES)
    contents = record.get("contents")
    if not (isinstance(contents, list) and any(isinstance(c, dict) and "parts" in c for c in contents)):
        return record
    row = record | {"contents": [turn for content in contents for turn in _vertex_turns(content)]}
    for key in row.keys() & {"systemInstruction", "system_instruction"}:
        if isinstance(row[key], dict):
            row[key] = "".join(turn["content"] for turn in _vertex_turns(row[key]))
    if row.get("tools"):
        row["tools"] = [each for tool in as_list(row["tools"], "'tools'") for each in _declarations(tool)]
    return renamed(
        row, {"contents": "messages", "systemInstruction": "system", "system_instruction": "system"}
    )


def _vertex_turns(content: Any) -> list[Row]:
    """Vertex AI holds a turn's text, thoughts, calls and results as its parts."""
    if not isinstance(content, dict) or content.get("parts") is None:
        raise BrokenRow("each of 'contents' needs a role and parts")
    turn: Row = {"role": content.get("role") or "user", "content": ""}
    turn |= {key: value for key, value in content.items() if key not in ("role", "parts")}
    results = []
    for written in as_list(content["parts"], "'parts'"):
        part = _fields(written) if isinstance(written, dict) else {"text": written}
        kinds = part.keys() & PART_KINDS
        turn = {key: value for key, value in part.items() if key not in (*kinds, "thought")} | turn
        if kinds == {"text"} and isinstance(part["text"], str):
            key = "reasoning_content" if part.get("thought") else "content"
            turn[key] = turn.get(key, "") + part["text"]
        elif kinds == {"functioncall"}:
            turn.setdefault("tool_calls", []).append(part["functioncall"])
        elif kinds == {"functionresponse"} and isinstance(result := part["functionresponse"], dict):
            labels = {"name": result.get("name"), "tool_call_id": result.get("id")}
            results.append({"role": "tool", "content": result.get("response"), **labels})
        else:
            found = "no text"
            if part.keys() - {"text"}:
                found = keys_found(key for key in written if written[key] is not None)
            raise BrokenRow(
                f"has a part that isn't text, a call or a result ({found}); only those are trained on"
            )
    return results if results and not turn["content"] and "tool_calls" not in turn else [*results, turn]


def _declarations(tool: Any) -> list[Any]:
    fields = _fields(tool) if isinstance(tool, dict) else {}
    if fields.keys() != {"functiondeclarations"}:
        raise BrokenRow(f"each of 'tools' needs functionDeclarations and no more ({keys_found(fields)})")
    return as_list(fields["functiondeclarations"], "'functionDeclarations'")


def _fields(written: Row) -> Row:
    """The service takes both functionCall and function_call."""
    return {key.replace("_", "").lower(): value for key, value in written.items() if value is not None}
