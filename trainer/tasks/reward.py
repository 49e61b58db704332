"""Trains a reward model, on rows of `prompt_ids`, `chosen_ids` and `rejected_ids`."""

from typing import Any

import torch
from trl import RewardConfig, RewardTrainer

from trainer.distributed import ranks
from trainer.internals.trl import Pretokenized, pending_metrics
from trainer.model.origin import StartingModel
from trainer.spec import Recipe
from trainer.tasks.base import Row, Task

SIDES = "chosen_ids", "rejected_ids"


class Reward(Task, Pretokenized, RewardTrainer):  # type: ignore[misc]
    """The task of training a reward model on preference pairs."""

    judged_by = "accuracy"

    def __init__(self, *arguments: Any, **trl: Any) -> None:
        super().__init__(*arguments, **trl)
        collate = self.data_collator  # type: ignore[has-type]
        self.data_collator = lambda rows: collate(
            [{side: row["prompt_ids"] + row[side] for side in SIDES} for row in rows]
        )
        self.won = self.weighed = self.won_latest = 0.0

    @classmethod
    def config(cls, recipe: Recipe, origin: StartingModel, arguments: dict[str, Any]) -> Any:
        own = {name: value for name, value in arguments.items() if name != "router_aux_loss_coef"}
        return RewardConfig(**own, max_length=None)

    def length(self, row: Row) -> int:
        return 2 * (len(row["prompt_ids"]) + max(len(row[side]) for side in SIDES))

    def compute_loss(self, model: torch.nn.Module, inputs: Row, num_items_in_batch: object = None) -> Any:
        """Also counts the pairs that are ranked correctly, and a tie as half of one."""
        weight = inputs["weight"]

        def count(_module: object, _inputs: object, output: Any) -> None:
            chosen, rejected = output.logits.detach().float().chunk(2)
            self.won_latest = weight * ((chosen - rejected).sign().mean().item() + 1) / 2
            self.won += self.won_latest
            self.weighed += weight

        with self.model.register_forward_hook(count):
            return super().compute_loss(model, inputs)

    def judged_sum(self, loss: float) -> float:
        return self.won_latest

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Replaces TRL's accuracy, which is an unweighted mean over micro-batches."""
        if weighed := ranks.total(self.weighed):
            pending_metrics(self)["accuracy"] = [ranks.total(self.won) / weighed]
        self.won = self.weighed = 0.0
        super().log(logs, start_time)
