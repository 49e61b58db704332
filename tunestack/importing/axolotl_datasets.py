"""Converts Axolotl's `datasets` and `test_datasets` into entries of `data.train` and `data.eval`."""

import re

from trainer.datasets.instructions import TRAINS
from trainer.datasets.turns import CONTENT_KEYS, ROLE_KEYS, ROLES
from tunestack.importing.axolotl_prompts import PromptFormat, wording
from tunestack.importing.draft import Draft
from tunestack.importing.entries import SPLIT_TEXTS, Entry, hub_location, set_entries, set_system
from tunestack.importing.tool_config import ToolConfig
from tunestack.importing.trl import FILE_LOADERS

ORIGINS = {"train": "datasets", "eval": "test_datasets"}


def convert(config: ToolConfig, draft: Draft) -> None:
    """Converts them. The chat template must be set already, as their wording may take its place."""
    _pretraining(config)
    sets = {key: [(each, wording(each)) for each in config.blocks(name)] for key, name in ORIGINS.items()}
    entries = {
        key: [each for entry, words in listed for each in _entries(entry, words, key, draft)]
        for key, listed in sets.items()
    }
    if not entries["train"]:
        config.error("datasets", "is required; name the data to train on")
        return
    set_entries(entries, ORIGINS, config, draft)
    every = sets["train"] + sets["eval"]
    if raw := [entry for entry, words in every if words.raw]:
        if all(words.raw or "text" in words.columns for _, words in every):
            if draft.get("data.chat_template"):
                config.note("datasets", "their formats are the whole prompt, so data.chat_template is none")
            draft.set("data.chat_template", "none", config, "datasets")
        else:
            for entry in raw:
                entry.note(
                    "type", "its prompt gets the other data sets' chat template; remove its own turn marks"
                )
    key = "default_system_message"
    set_system(config.maybe(key, str), key, config, draft)
    for entry, words in every:
        if all(other.system == words.system for _, other in every):
            set_system(words.system, "type.system_prompt", entry, draft)
        elif words.system:
            why = "data.system is for all entries; put the text in this one's prompt, or in a column"
            entry.note("type.system_prompt", f"not carried over: {why}")


def _pretraining(config: ToolConfig) -> None:
    """Makes `pretraining_dataset`, which may be a bare name, the `datasets` of plain text."""
    sets = config.values.get("pretraining_dataset")
    if sets and "datasets" not in config.values:
        listed = [
            {"path": each} if isinstance(each, str) else each
            for each in (sets if isinstance(sets, list) else [sets])
        ]
        config.values["pretraining_dataset"] = [
            {"type": "pretrain"} | each if isinstance(each, dict) else each for each in listed
        ]
        config.rename("pretraining_dataset", "datasets")
        config.note("datasets", SPLIT_TEXTS)


def _entries(entry: ToolConfig, words: PromptFormat, key: str, draft: Draft) -> list[Entry]:
    """Returns one of our entries for each of the data set's files."""
    split, _, part = entry.take("split", str, "train").removesuffix("]").partition("[")
    settings: Entry = {"columns": words.columns, "prompt": words.prompt}
    weight = entry.take("weight", float, 1) if key == "train" else 1
    if first := re.fullmatch(r"0?:([1-9]\d{0,8})", part):
        settings["max_rows"] = int(first[1])
    elif (share := re.fullmatch(r"0?:([1-9]\d?)%", part)) and key == "train":
        weight *= int(share[1]) / 100
        entry.note(
            "split", f"[{part}] becomes a weight, which samples that share; Axolotl takes the first rows"
        )
    elif part:
        entry.leave("split", f"all of '{split}' is read, not [{part}]; see the entry's max_rows")
    settings["weight"] = None if weight == 1 else weight
    settings = {name: value for name, value in settings.items() if value}
    _turns(entry)
    return [{"path": location, **settings} for location in _locations(entry, split, key, draft)]


def _locations(entry: ToolConfig, split: str, key: str, draft: Draft) -> list[str]:
    path, files = entry.take("path", str, ""), entry.names("data_files")
    entry.values.pop("ds_type", None)  # a file's ending says it
    if not path:
        entry.error("path", "is required; name the data set")
    if path in FILE_LOADERS:
        return [draft.location(file) for file in files]
    if re.search(r"^[/.~]|://|\.(jsonl?|csv|parquet|txt)$", path) or draft.find(path):
        inside = (file if draft.find(file) else f"{path.rstrip('/')}/{file}" for file in files)
        return [draft.location(each) for each in inside] or [draft.location(path)]
    name = "@".join(filter(None, (path, entry.maybe("revision", str))))
    if files:
        return [f"hf://{name}/{file}" for file in files]
    return [hub_location(name, entry.maybe("name", str), split, key)]


def _turns(entry: ToolConfig) -> None:
    """Notes the names of a turn's keys and roles that we wouldn't recognise."""
    mappings = entry.block("message_property_mappings")
    for config, prefix in (mappings, ""), (entry, "message_field_"):
        for key, known in ("role", ROLE_KEYS), ("content", CONTENT_KEYS), ("training", TRAINS):
            if (name := config.maybe(prefix + key, str)) and name not in known:
                config.leave(
                    prefix + key, f"rename '{name}' in the turns to one of {', '.join(sorted(known))}"
                )
    roles = entry.block("roles")
    for role in list(roles.values):
        if unknown := [name for name in roles.names(role) if ROLES.get(name.lower()) != role]:
            roles.leave(role, f"rename the role {', '.join(unknown)} in the turns to {role}")
    if any(ROLES.get(role) != "assistant" for role in entry.names("roles_to_train")):
        entry.leave("roles_to_train", "only the assistant's turns are trained")
    if entry.take("train_on_eos", str, "turn") != "turn":
        entry.leave("train_on_eos", "the token that ends each trained turn is trained")
