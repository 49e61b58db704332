"""Trains by direct preference optimisation, on rows of `prompt_ids`, `chosen_ids` and `rejected_ids`."""

from trl import DPOConfig, DPOTrainer

from trainer.internals.trl import Pretokenized
from trainer.tasks.base import Row, TaskWithReference


class Dpo(TaskWithReference, Pretokenized, DPOTrainer):  # type: ignore[misc]
    """The task of direct preference optimisation (DPO)."""

    config_class = DPOConfig

    def length(self, row: Row) -> int:
        return 2 * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"])
