"""Takes the checksums of a run's `model/`, and holds a finished run's folder and inputs to its record."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer import activity
from trainer.errors import BadInput, Problem
from trainer.location import MODEL_KEYS, names_a_run
from trainer.runs import fingerprints, schema
from trainer.runs.folder import (
    ADAPTER_CONFIG,
    FACTS,
    MARKER,
    MODEL_CARD,
    RESTORE,
    RESULT_JSON,
    ROWS,
    RUN_JSON,
    TOKENS,
    Description,
    RunFolder,
    files_in,
    in_parallel,
    read_json,
)
from trainer.runs.record import RunRecord

MODEL_FILES = "model_files"  # the key of run.json
ANSWER_FILES = "answer_files"  # likewise, for `task: generate`
TEMPLATE = "chat_template.jinja"
# Where the base model is, which may be corrected after a move. Its weights have their own fingerprint.
_PLACE_OF_BASE = "base_model_name_or_path", "revision"
# Files that a loader would take in place of the run's own, or on top of them.
_LOADED = (
    *(ADAPTER_CONFIG, TEMPLATE, "chat_template.json", "config.json", "generation_config.json"),
    *("model.safetensors", "adapter_model.safetensors", "added_tokens.json", "special_tokens_map.json"),
)

Checksums = dict[str, dict[str, Any]]
Input = tuple[str, str, str]  # its key, its location and the fingerprint that the run recorded
PathOf = Callable[[str], Path | None]  # gives a location's path, unless it has to be downloaded


def checksums(model: Path) -> Checksums:
    """Returns each file's size and hash. The card is left out, since `score` and people rewrite it."""
    names = [name for name in files_in(model) if name != MODEL_CARD and "/." not in f"/{name}"]
    return _entries(model, sorted(names))


def require_finished_intact(folder: RunFolder) -> None:
    """Refuses a finished run whose records can't be read, or whose model isn't the one that it saved."""
    description = folder.description()
    if not description:
        raise BadInput(Problem(f"is missing or cut off; {RESTORE}", file=str(folder.path / RUN_JSON)))
    RunRecord.at(folder.path).checked(RESULT_JSON, {} if description.is_script else schema.RESULT)
    require_model_intact(folder.model, description)
    if description.generates:
        fix = f"{RESTORE}; or move {folder.path} away and start the run again, to answer anew"
        if problems := list(_differences(folder.path, description.get(ANSWER_FILES, {}), fix)):
            raise BadInput(*problems)


def require_model_intact(model: Path, description: Mapping[str, Any]) -> None:
    """`description` is the run.json beside that folder. Without checksums, only a loss can be told."""
    fix = f"{RESTORE}; or remove its run's {RESULT_JSON} and start that again, to train what is needed anew"
    described = Description(description)
    recorded, ours = described.model_files, described.is_by_trainer
    if (recorded or ours) and not model.is_dir():
        raise BadInput(Problem(f"is missing; {fix}", file=str(model)))
    if recorded:
        problems = list(_differences(model, recorded, fix))
        added = "isn't among the files that the run saved, and would be loaded with them; remove it"
        problems += [
            Problem(added, file=str(model / name))
            for name in _LOADED
            if name not in recorded and (model / name).exists()
        ]
    else:
        lost = _lost_files(model, described) if ours else []
        problems = [Problem(f"is missing; {fix}", file=str(model / name)) for name in lost]
    if problems:
        raise BadInput(*problems)


def require_rows_intact(folder: RunFolder) -> None:
    """Refuses stored rows that don't match their marker. Their tokens, which only training needs, aside."""
    rows = folder.path / ROWS
    files = RunRecord.at(folder.path).checked(f"{ROWS}/{MARKER}", {"files": schema.FILES}).get("files", {})
    needed = {name: entry for name, entry in files.items() if not name.startswith(f"{TOKENS}/")}
    if problems := list(_differences(rows, needed, f"{RESTORE}; or remove {rows}, to read the data again")):
        raise BadInput(*problems)


def require_same_inputs(
    folder: RunFolder, inputs: Iterable[Input], mounted: PathOf, environ: Mapping[str, str]
) -> None:
    problems = []
    for key, location, recorded in inputs:
        now = _fingerprint(key, location, mounted(location), environ)
        if now and now != recorded:
            message = (
                f"'{location}' has changed since {folder.run} was trained on it, and the result is kept; "
                "to train again, give the new content a name of its own, which makes a new run, or move "
                f"{folder.path} away"
            )
            problems.append(Problem(message, key))
    if problems:
        raise BadInput(*problems)


def _fingerprint(key: str, location: str, path: Path | None, environ: Mapping[str, str]) -> str | None:
    """Returns None for an input that is gone or out of reach, which leaves the result as true as it was."""
    if path:
        if not path.exists():
            return None
        is_model = key == "model" or (key in MODEL_KEYS and names_a_run(location))
        return fingerprints.of_model(path) if is_model else fingerprints.of_data(path)
    command = [sys.executable, "-m", "trainer.sources.remote_inputs", key, location]
    done = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        print(f"warning: can't tell whether '{location}' has changed: {cause}", file=sys.stderr)
        return None
    return done.stdout.strip()


def matching(model: Path, recorded: Mapping[str, Any]) -> set[str]:
    """Returns the names of the files in that folder which are as the run saved them."""
    return {name for name, entry in _entries(model, recorded).items() if entry and entry == recorded[name]}


def _lost_files(model: Path, description: Description) -> list[str]:
    """Returns the files that the trainer has always saved for such a run, and that aren't there."""
    needed = ["tokenizer_config.json"]
    if description.recipe.get("method") != "full":
        needed += [ADAPTER_CONFIG, "adapter_model.safetensors"]
    else:
        shards = (read_json(model / "model.safetensors.index.json") or {}).get("weight_map")
        needed += ["config.json", *(shards.values() if isinstance(shards, dict) else ["model.safetensors"])]
    if (read_json(model.with_name(ROWS) / FACTS) or {}).get("chat_template"):
        needed.append(TEMPLATE)
    return [name for name in dict.fromkeys(map(str, needed)) if not (model / name).is_file()]


def _differences(folder: Path, recorded: Mapping[str, Any], fix: str) -> Iterator[Problem]:
    for name, entry in _entries(folder, recorded).items():
        if entry != recorded[name]:
            what = "has changed since the run saved it" if entry else "is missing"
            yield Problem(f"{what}; {fix}", file=str(folder / name))


def _entries(folder: Path, names: Iterable[str]) -> Checksums:
    return in_parallel(lambda name: _entry(folder / name), names)


def _entry(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    digest, size = hashlib.sha256(), 0
    try:
        for piece in _content(file):
            activity.pulse()
            digest.update(piece)
            size += len(piece)
    except PermissionError:
        raise BadInput(Problem("may not be read; change its permissions", file=str(file))) from None
    return {"bytes": size, "sha256": digest.hexdigest()}


def _content(file: Path) -> Iterator[bytes]:
    if file.name == ADAPTER_CONFIG and (config := read_json(file)):
        settings = {key: value for key, value in config.items() if key not in _PLACE_OF_BASE}
        yield json.dumps(settings, sort_keys=True).encode()
        return
    with file.open("rb") as stream:
        while piece := stream.read(2**23):
            yield piece
