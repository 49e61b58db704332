"""Saves and loads the trained weights and their moments, in files that no sharding shapes.

Each rank writes the pieces that it holds, as flat fp32 tensors named `PARAMETER@START`. Whoever resumes reads
the ranges that it needs from whichever files have them, so no rank ever gathers the whole state.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from trainer import activity
from trainer.checkpoints.moments import NAMES, read_moment, write_moment
from trainer.distributed import ranks
from trainer.distributed.sharding import ParameterSlice, strategy_for
from trainer.spec.shardings import SHARDINGS

FILE_BYTES = 2**30  # then the next file begins: they are held in memory one by one, and sent in parallel


class TrainedTensors:
    """The trained weights and AdamW moments that this rank holds."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, sharding: str) -> None:
        """`optimizer` is the one that accelerate has prepared."""
        self.model, self.sharding, self.strategy = model, sharding, strategy_for(sharding)
        self.adamw = self.strategy.adamw(optimizer.optimizer)
        self.buffers: dict[torch.Tensor, list[ParameterSlice]] = defaultdict(list)
        for piece in self.strategy.pieces(model, optimizer.optimizer):
            self.buffers[piece.buffer].append(piece)

    def save(self, folder: Path) -> None:
        if ranks.rank() > 0 and not SHARDINGS[self.sharding].shards_optimizer:
            return  # all ranks hold the same
        for order, kind in {0: "weights", **NAMES}.items():
            for part, tensors in enumerate(self._parts(order)):
                save_file(tensors, folder / f"{kind}-{ranks.rank()}{f'.{part}' if part else ''}.safetensors")
                tensors.clear()
                activity.pulse()

    def _parts(self, order: int) -> Iterator[dict[str, torch.Tensor]]:
        tensors: dict[str, torch.Tensor] = {}
        size = 0
        for buffer, pieces in self.buffers.items():
            values = read_moment(self.adamw, buffer, order) if order else buffer
            for piece in pieces:
                if size >= FILE_BYTES:
                    yield tensors
                    tensors, size = {}, 0
                tensors[f"{piece.name}@{piece.start}"] = piece.of(values).to("cpu", torch.float32, copy=True)
                size += 4 * piece.size
        yield tensors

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
