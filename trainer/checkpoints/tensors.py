"""Saves and loads the trained weights and their moments, in files that no sharding shapes.

Each rank writes the pieces that it holds, as flat fp32 tensors named `PARAMETER@START`. Whoever resumes reads
the ranges that it needs from whichever files have them, so no rank ever gathers the whole state.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import safe_open

from trainer import activity
from trainer.checkpoints.moments import NAMES, read_moment, write_moment
from trainer.checkpoints.staging import StagingFolder
from trainer.distributed import ranks
from trainer.distributed.sharding import ParameterSlice, strategy_for

FILE_BYTES = 2**30  # then the next file begins: they are staged one by one, and sent in parallel
COPIED_AT_ONCE = 2**24  # values, from the device


class TrainedTensors:
    """The trained weights and AdamW moments that this rank holds."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, sharding: str) -> None:
        """`optimizer` is the one that accelerate has prepared."""
        self.model, self.strategy = model, strategy_for(sharding)
        self.adamw = self.strategy.adamw(optimizer.optimizer)
        self.buffers: dict[torch.Tensor, list[ParameterSlice]] = defaultdict(list)
        for piece in self.strategy.pieces(model, optimizer.optimizer):
            self.buffers[piece.buffer].append(piece)

    @property
    def file_sizes(self) -> list[int]:
        """The bytes of the tensors in each file that this rank writes."""
        return [_bytes_of(pieces) for pieces in self._parts()] * (1 + len(NAMES))

    def save(self, staging: StagingFolder) -> None:
        for order, kind in {0: "weights", **NAMES}.items():
            buffer = values = None
            for part, pieces in enumerate(self._parts()):
                name = f"{kind}-{ranks.rank()}{f'.{part}' if part else ''}.safetensors"
                with staging.create(name, _bytes_of(pieces)) as file:
                    _write_header(file, pieces)
                    for piece in pieces:
                        if values is None or piece.buffer is not buffer:
                            buffer, values = (
                                piece.buffer,
                                None,
                            )  # which frees the last before the next is made
                            values = read_moment(self.adamw, buffer, order) if order else buffer
                        for chunk in piece.of(values).split(COPIED_AT_ONCE):
                            file.write(chunk.to("cpu", torch.float32).numpy().data)
                            activity.pulse()

    def _parts(self) -> list[list[ParameterSlice]]:
        """Divides the pieces among the files of one kind."""
        if self.strategy.is_replica(self.model):
            return []
        parts: list[list[ParameterSlice]] = [[]]
        size = 0
        for piece in (piece for pieces in self.buffers.values() for piece in pieces):
            if size >= FILE_BYTES:
                parts.append([])
                size = 0
            parts[-1].append(piece)
            size += 4 * piece.size
        return parts

    @torch.no_grad()
    def load_weights(self, files: list[Path]) -> None:
        weights = _StoredTensors(files, "weights")
        self.strategy.load_weights(self.model, lambda tensor, name: weights.fill(tensor, name, 0))
        for buffer, pieces in self.buffers.items():
            weights.fill_pieces(buffer, pieces)

    @torch.no_grad()
    def load(self, files: list[Path], updates: int) -> None:
        self.load_weights(files)
        for order, kind in NAMES.items():
            moments = _StoredTensors(files, kind)
            for buffer, pieces in self.buffers.items():
                moment = torch.zeros_like(buffer)
                moments.fill_pieces(moment, pieces)
                write_moment(self.adamw, buffer, order, moment, updates)


def _bytes_of(pieces: list[ParameterSlice]) -> int:
    return 4 * sum(piece.size for piece in pieces)


def _write_header(file: BinaryIO, pieces: list[ParameterSlice]) -> None:
    """Begins a safetensors file. The library's writer wants a path, and a further copy of all its tensors."""
    entries, end = {}, 0
    for piece in pieces:
        offsets = end, (end := end + 4 * piece.size)
        entries[f"{piece.name}@{piece.start}"] = {
            "dtype": "F32",
            "shape": [piece.size],
            "data_offsets": offsets,
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # to align the tensors
    file.write(len(header).to_bytes(8, "little") + header)


class _StoredTensors:
    """One kind of tensor in a checkpoint's files, readable by parameter and range."""

    def __init__(self, files: list[Path], kind: str) -> None:
        self.stored: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for path in (path for path in files if path.name.startswith(f"{kind}-")):
            file: Any = safe_open(path, framework="pt")
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name, _, start = key.rpartition("@")
                self.stored[name].append((int(start), file.get_slice(key)))

    def fill_pieces(self, tensor: torch.Tensor, pieces: list[ParameterSlice]) -> None:
        for piece in pieces:
            self.fill(piece.of(tensor), piece.name, piece.start)

    def fill(self, target: torch.Tensor, name: str, start: int) -> None:
        filled = 0
        for first, values in self.stored[name]:
            low, high = max(start, first), min(start + len(target), first + values.get_shape()[0])
            if low < high:
                target[low - start : high - start] = values[low - first : high - first]
                filled += high - low
        if filled != len(target):
            raise RuntimeError(f"the checkpoint holds {filled} of the {len(target)} values needed of {name}")
