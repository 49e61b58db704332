"""Writes a tool's data sets, and their system prompt, into the `data` block in its shortest form."""

from typing import Any
from urllib.parse import urlencode

from tunestack.importing.draft import Draft
from tunestack.importing.tool_config import ToolConfig

Entry = dict[str, Any]
SPLIT_TEXTS = "a long text is split into rows of train.max_length; short texts are not joined"


def set_entries(
    entries: dict[str, list[Entry]], origins: dict[str, str], config: ToolConfig, draft: Draft
) -> None:
    """Sets `data.train` and `data.eval`. What all share is said once. `origins` has the tool's keys."""
    every = [entry for listed in entries.values() for entry in listed]
    shared = {
        name: every[0].get(name) or None
        for name in ("columns", "prompt")
        if every and all(entry.get(name) == every[0].get(name) for entry in every)
    }
    for key, listed in entries.items():
        own = [{k: v for k, v in each.items() if k == "path" or (v and k not in shared)} for each in listed]
        short = [entry if len(entry) > 1 else entry["path"] for entry in own]
        single = len(short) == 1 and isinstance(short[0], str)
        draft.set(f"data.{key}", short[0] if single else short or None, config, origins[key])
    for name, value in shared.items():
        draft.set(f"data.{name}", value, config, origins["train"])


def set_system(text: str | None, key: str, config: ToolConfig, draft: Draft) -> None:
    """Sets `data.system`, where rows have a place for it. The columns and template must be set already."""
    if not (text and text.strip()):
        return
    if "text" in (draft.get("data.columns") or ()):
        config.note(key, "not carried over: plain text has no system turn")
    elif draft.get("data.chat_template") == "none":
        config.note(key, "not carried over: data.system needs a chat template; put the text in data.prompt")
    else:
        draft.set("data.system", text, config, key)


def hub_location(path: str, config: str | None, split: str, key: str = "train") -> str:
    """Returns the location, without the options that are at their default."""
    options = {
        "config": config != "default" and config,
        "split": (split, key) != ("train", "train") and split,
    }
    query = urlencode({name: value for name, value in options.items() if value})
    return f"hf://{path}?{query}" if query else f"hf://{path}"
