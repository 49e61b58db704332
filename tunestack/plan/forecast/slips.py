"""Remarks on settings that are valid, but more likely a slip of the pen than meant."""

import math
from collections.abc import Iterator

from trainer.datasets.rows import counted
from trainer.errors import Problem
from tunestack.plan.forecast.run import Forecast

MOST_EPOCHS = 20
LEARNING_RATES = 1e-8, 1e-2  # beyond which Adam learns nothing, or diverges
HIGHEST_FULL_RATE = 1e-3
NOTABLE_USD, SLACK = 100, 10  # a ceiling above the first that is so many times the most expected


def slips(forecast: Forecast) -> Iterator[Problem]:
    experiment, work = forecast.workload.run.experiment, forecast.work
    if not experiment.uses_trainer:
        return
    train = experiment.train
    stated = 0 if train.max_steps else train.epochs or 1
    epochs = (work and work.epochs) or stated
    if epochs > MOST_EPOCHS and (train.epochs or train.max_steps):
        rows = f" over {counted(work.rows, 'row')}" if work and work.rows else ""
        message = f"makes {epochs:,.0f} epochs{rows}, which a model learns by heart; 1 to 5 are usual"
        yield Problem(message, "train.max_steps" if train.max_steps else "train.epochs")
    rate, (lowest, highest) = experiment.learning_rate, LEARNING_RATES
    if rate < lowest or rate >= highest or (experiment.method == "full" and rate > HIGHEST_FULL_RATE):
        effect = "too low to learn anything" if rate < lowest else "likely to wreck the model"
        yield Problem(f"{rate:g} is {effect}; check its exponent", "train.learning_rate")
    if work and work.rows and 1 < work.rows < (train.global_batch_size or 0) and not train.max_steps:
        message = f"is more than all {work.rows:,} rows, so an epoch is one step; lower it, or check the data"
        yield Problem(message, "train.global_batch_size")
    ceiling, expected = forecast.ceiling_usd or 0, forecast.expected_usd
    if forecast.duration and expected and ceiling > max(NOTABLE_USD, SLACK * expected[1]):
        enough = math.ceil(2 * forecast.duration.hours[1])
        if enough < (hours := forecast.workload.compute.max_hours):
            message = f"{hours:g} lets it cost ${ceiling:,.2f}, where at most ${expected[1]:,.2f} is expected"
            yield Problem(f"{message}; {enough} would do", "compute.max_hours")
