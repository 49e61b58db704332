"""Downloads a data set from the hub: `hf://org/name[@revision][/path][?config=NAME&split=NAME]`.

`datasets` divides files in another way: it would train on Test.csv, and evaluate on eval and test together.
"""

import hashlib
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from filelock import FileLock
from huggingface_hub import HfApi

from trainer.errors import BadInput, Problem, suggest
from trainer.location import HubPath
from trainer.sources import hub_cache, scratch
from trainer.sources.data_files import EVAL_SPLITS, format_of, in_split, not_data
from trainer.sources.hub import hub_errors

ADDRESS = re.compile(
    r"hf://(?:datasets/)?(?P<id>[^/@?]+(?:/[^/@?]+)?)(?:@(?P<revision>[^/?]+))?/?(?P<path>[^?]*)\??(?P<query>.*)"
)


def download(source: HubPath, key: str) -> Path:
    """Returns a folder that holds the files of one split and no others, or the one file that was named."""
    location = source.text
    address = ADDRESS.fullmatch(location)
    options = dict(parse_qsl(address["query"], keep_blank_values=True)) if address else {}
    if not address or options.keys() - {"config", "split"}:
        message = "write hf://org/name[@revision][/path][?config=NAME&split=NAME]"
        raise BadInput(Problem(message, file=location))
    hub, path = HfApi(), address["path"].rstrip("/")
    with hub_errors(f"data.{key}", location):
        info = hub.dataset_info(address["id"], revision=address["revision"])

        def fetch(name: str) -> Path:
            return Path(hub.hf_hub_download(address["id"], name, repo_type="dataset", revision=info.sha))

        names = sorted(file.rfilename for file in info.siblings or ())
        if path in names:
            hub_cache.fetch(address["id"], str(info.sha), [path], "dataset")
            return fetch(path)
        configs = info.card_data.get("configs") if info.card_data and not path else None
        others = not_data(names)  # and on the hub, Markdown describes the data
        names = [name for name in names if name not in others and format_of(name) != ".md"]
        names = [name for name in names if not path or _matches(name, path)]
        try:
            names = _choose(names, configs or [], options, key)
        except LookupError as error:
            raise BadInput(Problem(str(error), file=location)) from None
        hub_cache.fetch(address["id"], str(info.sha), names, "dataset")
        files = {name: fetch(name) for name in names}
    folder = scratch() / "hub" / hashlib.sha256(repr(files).encode()).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(file)
    return folder


def _choose(names: list[str], configs: list[dict[str, Any]], options: dict[str, str], key: str) -> list[str]:
    """Picks the files of the configuration and split asked for, by the data set's card if it lists them."""
    config = _config(configs, options.get("config"))
    if folder := config.get("data_dir"):
        names = [name for name in names if _matches(name, folder)]
    wanted = [options["split"]] if "split" in options else EVAL_SPLITS if key == "eval" else ["train"]
    listed = config.get("data_files", "*")
    if isinstance(listed, list) and listed and isinstance(listed[0], dict):
        splits = {entry["split"]: entry["path"] for entry in listed}
        split = next((name for name in wanted if name in splits), None)
        if split is None:
            raise LookupError(f"has no split '{wanted[0]}'; add ?split=NAME, one of {', '.join(splits)}")
        names = _matching(names, splits[split], folder)
    else:
        names = _matching(names, listed, folder)
        of_split = next(filter(None, ([n for n in names if in_split(n, split)] for split in wanted)), [])
        if not of_split and "train" not in wanted:
            raise LookupError(f"has no files of a split '{wanted[0]}'; add ?split=NAME, or name a file")
        names = of_split or names
    if not names:
        raise LookupError("holds no JSON, CSV, TSV, Parquet, Arrow, Excel or text files; check the path")
    # Beside other files of rows, these are what those were made from.
    sources = [name for name in names if format_of(name) in (".arrow", ".xlsx")]
    others = [name for name in names if name not in sources]
    return others if any(format_of(name) != ".txt" for name in others) else names


def _config(configs: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    known = {config["config_name"]: config for config in configs} or {"default": {}}
    if name:
        if name not in known:
            raise LookupError(f"has no config '{name}'; {suggest(name, known)}")
        return known[name]
    for name, config in known.items():
        if len(known) == 1 or name == "default" or config.get("default"):
            return config
    raise LookupError(f"has several configs; add ?config=NAME, one of {', '.join(known)}")


def _matching(names: list[str], patterns: str | list[str], folder: str | None) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return [name for name in names if any(_matches(name, str(Path(folder or "", p))) for p in patterns)]


def _matches(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern.replace("**/", "*")) or name.startswith(f"{pattern.rstrip('/')}/")
