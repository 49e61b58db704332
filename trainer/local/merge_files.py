"""Shows a model's files to a streamed merge with the experts stacked, as the model's class holds them."""

from collections.abc import Iterator
from typing import Any

import torch

from trainer.internals.transformers import as_in_files, fusions_of
from trainer.local.on_disk import CannotStream
from trainer.model.shards import WeightFiles
from trainer.sources.locations import ModelSource


class StackedWeightFiles(WeightFiles):
    """A model's safetensors files, in which experts that are stored one by one read as one fused weight."""

    def __init__(self, source: ModelSource, empty_model: Any) -> None:
        super().__init__(source)
        self.stored, self.model = WeightFiles(source), empty_model
        self.fusions = fusions_of(empty_model, self.files)
        for name, (keys, fuse) in self.fusions.items():
            try:
                fused = fuse(lambda key: torch.empty(self.stored.shapes[key], device="meta"))
            except (RuntimeError, ValueError):  # An expert is missing or misshapen, which loading explains.
                raise CannotStream(f"its files' parts of {name} don't go together") from None
            self.files[name], self.shapes[name] = self.files[keys[0]], tuple(fused.shape)
            for key in keys:
                del self.files[key], self.shapes[key]

    @property
    def largest_bytes(self) -> int:
        return self.stored.largest_bytes

    def read(self, key: str) -> torch.Tensor:
        if key not in self.fusions:
            return super().read(key)
        fused: torch.Tensor = self.fusions[key][1](self.stored.read)
        return fused

    def as_stored(self, key: str, weight: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Splits a fused weight again. Its parts are copies, since a file can't hold views of one tensor."""
        if key not in self.fusions:
            yield key, weight
            return
        for part, tensor in as_in_files(self.model, key, weight).items():
            yield part, tensor.clone(memory_format=torch.contiguous_format)
