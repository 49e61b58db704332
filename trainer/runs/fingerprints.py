"""Fingerprints a model's weights and a data set by their content, and reads only samples of large ones.

Runs record these, so the rules here can never change.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

from trainer import activity
from trainer.runs.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_WEIGHTS, read_json

WEIGHTS, INPUTS = "weights", "inputs"  # the keys of run.json
WHOLE_MODEL_BYTES = 2**29
WHOLE_DATA_BYTES = 2**32
MOST_DATA_FILES = 10_000  # that are read. Smaller ones than these count by name and size.
WINDOW_BYTES = 2**12
BYTES_PER_WINDOW = 2**21
MOST_WINDOWS_OF_A_TENSOR = 64
_MOST_HEADER_BYTES = 10**8  # safetensors' own limit
_AT_ONCE = 16


def weight_files(find: Callable[[str], Path | None]) -> list[Path]:
    """Returns the files of weights that a loader would read. `find` gives a file by name, if it exists."""
    for name in ADAPTER_WEIGHTS if find(ADAPTER_CONFIG) else MODEL_WEIGHTS:
        if single := find(name):
            return [single]
        if index := find(f"{name}.index.json"):
            shards = (read_json(index) or {}).get("weight_map")
            names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
            return [file for file in map(find, names) if file]
    return []


def of_model(folder: Path) -> str:
    return of_weights(weight_files(lambda name: folder / name if (folder / name).is_file() else None))


def of_weights(files: Sequence[Path]) -> str:
    """Samples every tensor, so an update to any shows. How the tensors are sharded doesn't count."""
    whole = sum(file.stat().st_size for file in files) <= WHOLE_MODEL_BYTES
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return _combined(line for lines in pool.map(partial(_tensors, whole=whole), files) for line in lines)


def of_data(path: Path) -> str:
    """Takes a file, or a folder's visible files with their names."""
    files = _visible(path) if path.is_dir() else {"": path}
    sizes = {name: file.stat().st_size for name, file in files.items()}
    read = set(sorted(sizes, key=lambda name: (-sizes[name], name))[:MOST_DATA_FILES])
    whole = sum(sizes[name] for name in read) <= WHOLE_DATA_BYTES

    def line(name: str) -> str:
        if name not in read:
            return f"{name} {sizes[name]}"
        with files[name].open("rb", buffering=0) as file:
            windows = None if whole else sizes[name] // BYTES_PER_WINDOW
            return f"{name} {sizes[name]} {_digest(file, 0, sizes[name], windows)}"

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return _combined(pool.map(line, files))


def _visible(folder: Path) -> dict[str, Path]:
    """Leaves out what reading the data adds to its folder, too."""
    found = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        for file in (Path(parent, name) for name in names if not name.startswith((".", "~$"))):
            if file.is_file() and not file.match("cache-*.arrow"):
                found[file.relative_to(folder).as_posix()] = file
    return found


def _tensors(path: Path, whole: bool) -> list[str]:
    """Returns a line for each tensor, or one for the file if it has no header that lists them."""
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        if not (spans := _spans(file, size)):
            return [f"{size} {_digest(file, 0, size, None if whole else size // BYTES_PER_WINDOW)}"]
        lines = []
        for name, (start, length) in spans.items():
            windows = None if whole else min(length // BYTES_PER_WINDOW, MOST_WINDOWS_OF_A_TENSOR)
            lines.append(f"{name} {_digest(file, start, length, windows)}")
        return lines


def _spans(file: BinaryIO, size: int) -> dict[str, tuple[int, int]]:
    """Returns the start and length of each tensor of a safetensors file, by its name, type and shape."""
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, _MOST_HEADER_BYTES):
        return {}
    spans = {}
    try:
        for name, tensor in json.loads(file.read(length)).items():
            if name != "__metadata__":
                start, end = map(int, tensor["data_offsets"])
                spans[f"{name} {tensor['dtype']} {tensor['shape']}"] = 8 + length + start, end - start
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
    return spans


def _digest(file: BinaryIO, start: int, length: int, windows: int | None) -> str:
    """Hashes all of the span, or its two ends and that many windows, but at least one, between them."""
    steps = max(windows or 0, 1) + 1
    if windows is None or length <= 4 * (steps + 1) * WINDOW_BYTES:
        pieces = [(offset, min(2**23, length - offset)) for offset in range(0, length, 2**23)]
    else:
        pieces = [((length - WINDOW_BYTES) * step // steps, WINDOW_BYTES) for step in range(steps + 1)]
    digest = hashlib.sha256()
    for offset, size in pieces:
        activity.pulse()
        digest.update(os.pread(file.fileno(), size, start + offset))
    return digest.hexdigest()


def _combined(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(sorted(lines)))).hexdigest()[:32]
