"""Reads and writes a model's safetensors files, holding no more than one shard in memory."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import errors, hf_hub_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from trainer.errors import BadInput, Problem
from trainer.sources.hub import hub_errors
from trainer.sources.locations import ModelSource

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def file_of(source: ModelSource, name: str) -> Path | None:
    """Returns one of the model's files, downloaded if need be, or None if it has no such file."""
    if not source.revision:
        return path if (path := Path(source.path, name)).is_file() else None
    with hub_errors("model", source.name):
        try:
            return Path(hf_hub_download(source.path, name, revision=source.revision))
        except errors.EntryNotFoundError:
            return None


class WeightFiles:
    """A model's safetensors files, as tensors by name. It is empty if the model has none."""

    def __init__(self, source: ModelSource) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        try:
            for path in _weight_files(source):
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it isn't iterable)
                        self.files[key], self.shapes[key] = path, tuple(file.get_slice(key).get_shape())
        except (SafetensorError, ValueError, KeyError) as error:
            message = f"can't read the weights of '{source.name}' ({error}); save or fetch it again"
            raise BadInput(Problem(message, "model")) from None

    @property
    def largest_bytes(self) -> int:
        return max(path.stat().st_size for path in set(self.files.values()))

    def read(self, key: str) -> torch.Tensor:
        """Returns a copy, in fp32 unless it holds integers. Closing the file gives its pages back."""
        with safe_open(self.files[key], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(key)
            return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _weight_files(source: ModelSource) -> list[Path]:
    if single := file_of(source, SINGLE):
        return [single]
    index = file_of(source, INDEX)
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
    paths = {name: file_of(source, name) for name in names}
    if missing := [name for name, path in paths.items() if not path]:
        raise ValueError(f"{missing[0]} is missing")
    return [path for path in paths.values() if path]


def write_shards(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path, shard_bytes: int) -> None:
    """Saves the tensors as transformers does. A tensor larger than `shard_bytes` gets a file of its own."""
    written: list[list[str]] = []
    shard: dict[str, torch.Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.part", {"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > shard_bytes:
            flush()
        shard[key] = tensor.contiguous()
        total += tensor.nbytes
    flush()
    count = len(written)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(written):
        name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE
        (folder / f"{number}.part").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
