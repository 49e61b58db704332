"""Chooses the epochs, batch size and learning rate that an experiment omits, from its rows and its model.

benchmarks/defaults.py measures the choice.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from trainer.spec.training import USUAL_BATCH_SIZE, Lora

if TYPE_CHECKING:
    from trainer.spec.recipe import Settings

WANTED_STEPS = 100
MOST_EPOCHS = 20
SMALLEST_BATCH_SIZE = 4
# Up to each hidden size, the multiple of the task's learning rate that an adapter gets.
RATE_FACTORS = {1024: 5, 2048: 2.5, 4096: 1.5}
# DPO's and KTO's rates suit so many rows. Fewer get a rate that is higher in proportion, up to a limit.
PREFERENCE_ROWS, MOST_PREFERENCE_FACTOR = 16_000, 10


def choose(settings: Settings, rows: int | None, width: int | None) -> dict[str, float]:
    """Returns a value for each omitted key of `train`. With `max_steps`, there are no epochs to choose.

    `rows` are those of an epoch, and `width` is the model's hidden size. None stands for unknown.
    """
    train = settings.train
    if settings.task_spec.samples:  # Each step samples many completions, so none is added unasked.
        rows = width = None
    batch_size = train.global_batch_size or _batch_size(rows)
    values = {"global_batch_size": batch_size, "learning_rate": _learning_rate(settings, rows, width)}
    if not train.max_steps:
        values["epochs"] = _epochs(rows, batch_size)
    return {key: value for key, value in values.items() if getattr(train, key) is None}


def _batch_size(rows: int | None) -> int:
    """Halves the usual size until one epoch has enough steps, since that costs no more tokens."""
    size = USUAL_BATCH_SIZE
    while rows and size > SMALLEST_BATCH_SIZE and rows < size * WANTED_STEPS:
        size //= 2
    return size


def _epochs(rows: int | None, batch_size: int) -> int:
    """Repeats the rows until there are enough steps. A batch above the usual size adds no repeats."""
    if not rows:
        return 1
    steps = math.ceil(rows / min(batch_size, USUAL_BATCH_SIZE))
    return min(math.ceil(WANTED_STEPS / steps), MOST_EPOCHS)


def _learning_rate(settings: Settings, rows: int | None, width: int | None) -> float:
    adapter, full = settings.task_spec.learning_rates
    if settings.method == "full":
        return full
    lora = settings.lora
    if lora.modules_to_save:  # Layers that are trained whole share the adapter's rate.
        return adapter
    factor = next((factor for widest, factor in RATE_FACTORS.items() if width and width <= widest), 1)
    if rows and settings.task_spec.has_reference:
        factor *= min(max(1, PREFERENCE_ROWS / rows), MOST_PREFERENCE_FACTOR)
    # An update grows with alpha, so an adapter that is scaled up already has that part of the factor.
    scale = lora.alpha * (math.sqrt(lora.rank) if lora.rslora else 1) / Lora().alpha
    return float(f"{adapter * max(1, factor / max(1, scale)):.2g}")
