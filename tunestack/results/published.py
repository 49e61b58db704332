"""Chooses the files of a model that get published, and takes this machine's places out of them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from trainer.card import snippet, vllm
from trainer.card.card import A_PLACE, SETTINGS, card_of_run, saved_in, settings_block, snippet_block
from trainer.card.saved import PROCESSOR_FILES
from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun
from trainer.runs.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_CARD, MODEL_WEIGHTS, PROMPTS, read_json
from trainer.spec import Recipe

CONFIGS = ADAPTER_CONFIG, "config.json", "generation_config.json", "tokenizer_config.json", *PROCESSOR_FILES
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("tekken.json", "vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
LICENCES = "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt"
WEIGHTS = [name for single in MODEL_WEIGHTS for name in (single, f"{single}.index.json")]
NAMES_A_PLACE = re.compile(r"name_or_path|_(path|file|dir)$")  # a config's key
UNPUBLISHED_BASE = "BASE_MODEL"
# The snippet of releases that loaded and asked every model alike.
EARLIER_SNIPPET = re.compile(r"```python\n[^`]*# this folder, or its id on the Hub\n[^`]*```")


@dataclass(frozen=True)
class Base:
    """An adapter's base model on the hub."""

    hub_id: str
    revision: str | None


def model_files(folder: Path) -> list[str]:
    """Returns the names of the files that a loader reads, and of a licence."""
    adapter = (folder / ADAPTER_CONFIG).is_file()
    weights = [name for name in (ADAPTER_WEIGHTS if adapter else WEIGHTS) if (folder / name).is_file()][:1]
    if not weights:
        raise BadInput(Problem("holds no weights; save them there, or fetch the run again", file=str(folder)))
    if weights[0].endswith(".index.json"):
        weights += _config(folder / weights[0]).get("weight_map", {}).values()
    configs = [
        name for name in CONFIGS if (folder / name).is_file() and not (adapter and name == "config.json")
    ]
    templates = [
        file.relative_to(folder).as_posix() for file in folder.glob("additional_chat_templates/*.jinja")
    ]
    others = [name for name in (*TOKENIZER_FILES, *LICENCES) if (folder / name).is_file()]
    if missing := [name for name in weights if not (folder / name).is_file()]:
        raise BadInput(Problem("is missing; fetch the run again", file=str(folder / missing[0])))
    return sorted({*weights, *configs, *templates, *others, *_own_code(folder, configs)})


def published(run: FinishedRun, folder: Path, repository: str, base: Base | None) -> dict[str, Path | bytes]:
    """Returns what to upload, by name. The files that differ from the folder's are changed only in memory."""
    names = model_files(folder)
    if folder == run.folder.model and not run.description.is_script and run.description.model_files:
        saved = [name for name in run.description.model_files if name != PROMPTS]
        names = sorted({*saved, *(name for name in names if name in LICENCES)})
    files: dict[str, Path | bytes] = {name: folder / name for name in names}
    texts = {MODEL_CARD: str(_card(run, folder, repository, base))}
    for name in files.keys() & CONFIGS:
        config = _config(folder / name)
        public = _without_places(config)
        if name == ADAPTER_CONFIG:
            public["base_model_name_or_path"] = base and base.hub_id
            public["revision"] = base and base.revision
        if public != config:
            files[name] = json.dumps(public, indent=2, ensure_ascii=False).encode()
        texts[name] = json.dumps(public, ensure_ascii=False)
    _require_no_place(run, folder, texts)
    return {MODEL_CARD: texts[MODEL_CARD].encode(), **files}


def _config(file: Path) -> dict[str, Any]:
    if (config := read_json(file)) is None:
        raise BadInput(Problem("can't be read; fetch the run again", file=str(file)))
    return config


def _own_code(folder: Path, configs: list[str]) -> list[str]:
    """Returns the Python files that the configs name under `auto_map`, with those that they import."""
    classes = json.dumps([_config(folder / name).get("auto_map") for name in configs])
    modules, found = re.findall(r'"(\w+)\.\w+"', classes), []
    for module in modules:
        if (name := f"{module}.py") not in found and (folder / name).is_file():
            found.append(name)
            code = (folder / name).read_text(encoding="utf-8", errors="replace")
            modules += re.findall(r"(?m)^\s*from\s+\.(?:\s+import\s+)?(\w+)", code)
    return found


def _without_places(config: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the keys in which the libraries note where they read a file."""
    return {
        key: _without_places(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (isinstance(value, str) and NAMES_A_PLACE.search(key) and _is_local(key, value))
    }


def _is_local(key: str, value: str) -> bool:
    return key.lstrip("_") == "name_or_path" or bool(A_PLACE.match(value))


def _card(run: FinishedRun, folder: Path, repository: str, base: Base | None) -> ModelCard:
    """Points the card's snippet and commands at the repository, and keeps what a person has added."""
    adapter = (folder / ADAPTER_CONFIG).is_file()
    chat = (folder / "chat_template.jinja").is_file()
    vision = any((folder / name).is_file() for name in PROCESSOR_FILES)
    card = run.card if folder == run.folder.model else ModelCard.load(folder / MODEL_CARD)
    if not card:
        saved = saved_in(run.folder.model, base.hub_id if base else None, chat, not adapter, vision)
        card = card_of_run(run.folder.model, saved)
    hub_id = base.hub_id if base else None if adapter else card.data.get("base_model")
    if isinstance(hub_id, str) and A_PLACE.match(hub_id):  # which a script's card may have
        hub_id = None
    text = card.content
    if earlier := EARLIER_SNIPPET.search(text):
        saved = saved_in(run.folder.model, hub_id, chat, not adapter, vision)
        text = text.replace(earlier[0], snippet_block(saved, run.result))
    settings = f"{SETTINGS}\n\n{settings_block(run.settings, hub_id)}\n"
    text = re.sub(rf"(?m)^{SETTINGS}\s*\n(?:    .*\n?)+", lambda _: settings, text)
    text = text.replace(snippet.FOLDER, f'folder = "{repository}"')
    served = base or Base(UNPUBLISHED_BASE, None)
    text = vllm.for_repository(text, repository, served.hub_id, served.revision)
    if adapter and not base:
        asking = f"base = \"{UNPUBLISHED_BASE}\"  # It isn't on the Hub: name your copy's folder."
        text = text.replace(snippet.BASE, asking)
    pushed = ModelCard(text)
    pushed.data["base_model"] = hub_id
    return pushed


def _require_no_place(run: FinishedRun, folder: Path, texts: dict[str, str]) -> None:
    """Refuses what a person, or a script's library, has written into the files."""
    problems = []
    for name, text in texts.items():
        if named := [place for place in _places(run) if re.search(rf"(?<![\w/.]){re.escape(place)}\b", text)]:
            message = f"names {named[0]}, which would be published; remove it there"
            problems.append(Problem(message, file=str(folder / name)))
    if problems:
        raise BadInput(*problems)


def _places(run: FinishedRun) -> Iterator[str]:
    adapter = read_json(run.folder.model / ADAPTER_CONFIG) or {}
    stated = [place for _, place in run.settings.locations()] if isinstance(run.settings, Recipe) else []
    here = run.folder.path.absolute(), Path.cwd(), Path.home()
    for place in (*stated, str(adapter.get("base_model_name_or_path")), *map(str, here)):
        if re.match(r"/[^/]+/.|(gs|nfs)://", place):
            yield place.rstrip("/")
