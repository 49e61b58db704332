"""Chooses the epochs, batch size and learning rate that an experiment omits, from its rows and its model."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.recipe.recipe import Settings


def choose(settings: Settings, rows: int | None, width: int | None) -> dict[str, float]:
    """Returns a value for each omitted key of `train`. With `max_steps`, there are no epochs to choose.

    `rows` are those of an epoch, and `width` is the model's hidden size. None stands for unknown.
    """
    adapter, full = settings.task_spec.learning_rates
    values = {"global_batch_size": 16, "learning_rate": full if settings.method == "full" else adapter}
    if not settings.train.max_steps:
        values["epochs"] = 1
    return {key: value for key, value in values.items() if getattr(settings.train, key) is None}
