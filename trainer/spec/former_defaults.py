"""Gives the values that omitted keys of `train` had in format 1, when no run's id counted them."""

from trainer.spec.recipe import Settings

# For an adapter, and for all weights.
RATES = {
    "sft": (2e-4, 2e-5),
    "dpo": (5e-6, 1e-6),
    "kto": (5e-6, 1e-6),
    "reward": (1e-4, 1e-5),
    "grpo": (1e-5, 1e-6),
}


def former_defaults(settings: Settings) -> dict[str, float]:
    values: dict[str, float] = {"epochs": 1, "global_batch_size": 16, "max_length": 1024}
    if settings.task in RATES:
        adapter, full = RATES[settings.task]
        values["learning_rate"] = full if settings.method == "full" else adapter
    return values
