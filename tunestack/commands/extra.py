"""The commands that train or tokenize need libraries that a plain install leaves out."""

import importlib.util

from trainer.errors import BadInput


def require_train_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("datasets", "torch", "trl")):
        raise BadInput("this needs the training libraries; install tunestack again, as tunestack[train]")
