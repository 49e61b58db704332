"""Trains by supervised fine-tuning on rows that also name images, on the plain path."""

from functools import cached_property
from typing import Any

import torch
from peft import PeftModel

from trainer.internals.transformers import to_device
from trainer.model.classes import towers
from trainer.tasks.base import Row
from trainer.tasks.sft import Sft
from trainer.tokenize.encoding import IGNORED
from trainer.tokenize.image_encoder import HASHES, ImageEncoder


class SftWithImages(Sft):
    def __init__(self, *arguments: Any, image_encoder: ImageEncoder, **trl: Any) -> None:
        super().__init__(*arguments, **trl)
        self.image_encoder = image_encoder
        self.pad, self.data_collator = self.data_collator, self._collate_with_images  # type: ignore[has-type]

    @cached_property
    def _always_runs_tower(self) -> bool:
        """Sharded weights are gathered by all ranks together, and AdamW tells no gradient from one of 0."""
        model: Any = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        trained = (each.requires_grad for tower in towers(model).values() for each in tower.parameters())
        return self.plan.layout.shards_weights or any(trained)

    def _collate_with_images(self, rows: list[Row]) -> Any:
        if self._always_runs_tower and not any(row[HASHES] for row in rows):
            rows = [
                *rows,
                self.image_encoder.blank | {"labels": [IGNORED] * len(self.image_encoder.blank["input_ids"])},
            ]
        return self.pad(rows) | {HASHES: [row[HASHES] for row in rows]}

    def compute_loss(self, model: torch.nn.Module, inputs: Row, num_items_in_batch: object = None) -> Any:
        """Decodes the images only now, so that a step never holds more than a micro-batch's pixels."""
        pixels = self.image_encoder.inputs(inputs["input_ids"], inputs.pop(HASHES))
        return super().compute_loss(model, to_device(self, inputs | pixels))
