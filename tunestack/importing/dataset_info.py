"""Resolves LLaMA-Factory's data set names to locations and columns, by its dataset_info.json."""

from pathlib import Path

from stacks.config.document import Document
from trainer.errors import BadInput, Problem, suggest
from trainer.location import Location
from tunestack.importing.draft import Draft
from tunestack.importing.entries import Entry, hub_location, set_entries
from tunestack.importing.sharding import json_object, side_file
from tunestack.importing.tool_config import Launch, ToolConfig

INFO = "dataset_info.json"
ORIGINS = {"train": "dataset", "eval": "eval_dataset"}
# Their name for a part of a row -> ours, and the columns that need no mention.
PARTS = {
    "prompt": ("prompt", {"instruction"}),
    "query": ("input", {"input"}),
    "response": ("completion", {"output"}),
    "messages": ("messages", {"conversations", "messages"}),
    "images": ("images", {"images"}),
    "kto_tag": ("label", {"label", "kto_tag"}),
    **{part: (part, {part}) for part in ("system", "history", "tools", "chosen", "rejected")},
}
# Tags with these values are recognised anyway.
USUAL_TAGS = {
    *("role", "from", "content", "value", "user", "human", "assistant", "gpt", "system"),
    *("tool", "observation", "function", "function_call"),
}


def convert(launch: Launch, draft: Draft, dataset_dir: Path | None, plain_text: bool) -> None:
    config = launch.config
    names = {key: config.names(key) for key in ("dataset", "eval_dataset")}
    if not names["dataset"]:
        config.error("dataset", "is required; name the data to train on")
    folder = config.take("dataset_dir", str, "data")
    if dataset_dir and not (dataset_dir / INFO).is_file():
        raise BadInput(Problem(f"holds no {INFO}; check --dataset-dir", file=str(dataset_dir)))
    folder = str(dataset_dir or folder)
    found = side_file(f"{folder}/{INFO}", launch, draft)
    if found and INFO not in launch.files:
        folder = str(Path(found[0]).parent)
    info = json_object(*found) if found else {}
    if not found:
        config.note(
            "dataset", f"{folder}/{INFO} was not found, so the files' names are guesses; see --dataset-dir"
        )

    entries: dict[str, list[Entry]] = {"train": [], "eval": []}
    with_images = []
    for ours, key in ORIGINS.items():
        for name in names[key]:
            if not found:
                guesses = [f"{folder}/{name}{suffix}" for suffix in (".json", ".jsonl", ".csv", ".parquet")]
                entries[ours].append({"path": draft.location(next(filter(draft.find, guesses), guesses[0]))})
            elif name in info:
                entry = draft.track(Document(found[0], {name: info[name]})).block(name)
                columns = entry.values.get("columns")
                path = _location(entry, folder, ours)
                if not Location.parse(path).is_remote and isinstance(columns, dict) and "images" in columns:
                    with_images.append(path)
                entries[ours].append({"path": path, "columns": _columns(entry, plain_text)} | _sample(entry))
            else:
                config.error(key, f"{found[0]} has no '{name}'; {suggest(name, info)}")
    if with_images:
        media = config.take("media_dir", str, folder)
        for path in with_images:
            _note_images(media, path, config, draft)
    most, every = config.maybe("max_samples", int), entries["train"] + entries["eval"]
    if most and len(every) > 1:
        for each in every:
            each["max_rows"] = min(most, each.get("max_rows", most))
    set_entries(entries, ORIGINS, config, draft)
    if most and len(every) == 1:
        draft.set("data.max_rows", most, config, "max_samples")


def _sample(entry: ToolConfig) -> Entry:
    if not (rows := entry.maybe("num_samples", int)):
        return {}
    entry.note("num_samples", "becomes max_rows, which takes the first rows; to repeat rows, set a weight")
    return {"max_rows": rows}


def _note_images(media: str, path: str, config: ToolConfig, draft: Draft) -> None:
    """Says where a file's images must be, unless they are there."""
    there, here = Path(draft.location(media)), Path(path).parent
    if there.resolve() != here.resolve():
        why = f"the paths of images in {path} start at its own folder, and must stay within it"
        config.leave(
            "media_dir", f"{why}; move the images from {there}/ to {here}/, or that file to {there}/"
        )


def _location(entry: ToolConfig, folder: str, key: str) -> str:
    if hub_id := entry.maybe("hf_hub_url", str):
        for mirror in ("ms_hub_url", "om_hub_url"):
            entry.values.pop(mirror, None)
        path = "/".join(filter(None, (hub_id, entry.maybe("folder", str))))
        return hub_location(path, entry.maybe("subset", str), entry.take("split", str, "train"), key)
    if location := entry.maybe("cloud_file_name", str):
        return location
    if name := entry.maybe("file_name", str):
        return str(Path(folder, name))
    entry.error(
        "file_name", "is required, or hf_hub_url or cloud_file_name; download the data and name the file"
    )
    return ""


def _columns(entry: ToolConfig, plain_text: bool) -> dict[str, str]:
    for recognised in ("formatting", "ranking"):
        entry.values.pop(recognised, None)
    tags = entry.block("tags")
    for key, tag in list(tags.values.items()):
        if str(tags.values.pop(key)) not in USUAL_TAGS:
            tags.leave(key, f"'{tag}' may not be recognised; `tunestack data` will say")
    theirs = entry.block("columns")
    if plain_text:
        return {"text": theirs.take("prompt", str, "instruction")}
    named = {part: theirs.maybe(part, str) for part in PARTS}
    return {PARTS[part][0]: name for part, name in named.items() if name and name not in PARTS[part][1]}
