"""Merges an adapter with the whole model in memory, for the cases that can't be streamed."""

from pathlib import Path
from typing import Any

import torch

from trainer.model.loading import load_adapter, load_base, quantisation
from trainer.model.origin import StartingModel
from trainer.model.tokens import merged
from trainer.spec import Settings


class WholeMerge:
    """A merge of an adapter into its base with the whole model in memory."""

    def __init__(self, origin: StartingModel, recipe: Settings) -> None:
        self.remote, self.loader = recipe.trust_remote_code, origin.loader
        self.with_adapter = load_adapter(_base_as_trained(recipe, origin), origin)

    def merge(self) -> Any:
        self.model = merged(self.with_adapter)
        return self.model

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        self.model.to(dtype).save_pretrained(folder)
        self.model.to("meta")  # makes room for the saved one

    def reopen(self, folder: Path) -> Any:
        return self.loader.from_pretrained(folder, dtype=torch.float32, trust_remote_code=self.remote)


def _base_as_trained(recipe: Settings, origin: StartingModel) -> Any:
    """A QLoRA adapter has learnt on the rounded weights, so those are the ones that it is added to."""
    options: dict[str, Any] = {"dtype": torch.float32}
    if recipe.method != "qlora":
        return load_base(origin, recipe.trust_remote_code, **options)
    options |= {"quantization_config": quantisation(torch.float32), "device_map": {"": "cpu"}}
    return load_base(origin, recipe.trust_remote_code, **options).dequantize()
