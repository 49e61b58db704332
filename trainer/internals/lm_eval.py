"""Uses lm-eval's private parts."""

from functools import cache, partial
from importlib import import_module
from typing import Any

WITH_PROGRESS_BARS = "lm_eval.api.model", "lm_eval.api.task", "lm_eval.models.huggingface"


@cache
def hide_progress_bars() -> None:
    """It has no setting for this, and a pod's log would keep every redraw."""
    for module in map(import_module, WITH_PROGRESS_BARS):
        vars(module)["tqdm"] = partial(_hidden, module.tqdm)


def _hidden(tqdm: Any, *arguments: Any, **options: Any) -> Any:
    return tqdm(*arguments, **options | {"disable": True})
