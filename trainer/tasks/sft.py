"""Supervised fine-tuning, on rows of `input_ids` and `labels`."""

from __future__ import annotations

from typing import Any

from trl import SFTConfig, SFTTrainer

from trainer.recipe import Recipe
from trainer.tasks.base import Row, Task

UNTRAINED = -100


class Sft(Task, SFTTrainer):  # type: ignore[misc]
    @classmethod
    def config(cls, recipe: Recipe, arguments: dict[str, Any]) -> Any:
        return SFTConfig(**arguments, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})

    def length(self, row: Row) -> int:
        return len(row["input_ids"])

    def units(self, row: Row) -> int:
        return sum(label != UNTRAINED for label in row["labels"][1:])
