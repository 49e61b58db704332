"""Trains by direct preference optimisation, on rows of `prompt_ids`, `chosen_ids` and `rejected_ids`."""

from typing import Any

from trl import DPOConfig, DPOTrainer

from trainer.internals.trl import Pretokenized
from trainer.model.origin import Origin
from trainer.spec import Recipe
from trainer.tasks.base import Row, TaskWithReference


class Dpo(TaskWithReference, Pretokenized, DPOTrainer):  # type: ignore[misc]
    """The task of direct preference optimisation (DPO)."""

    @classmethod
    def config(cls, recipe: Recipe, origin: Origin, arguments: dict[str, Any]) -> Any:
        return DPOConfig(**arguments, max_length=None)

    def length(self, row: Row) -> int:
        return 2 * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"])

    def units(self, row: Row) -> int:
        return 1
