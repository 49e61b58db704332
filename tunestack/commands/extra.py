"""The commands that train, tokenize or merge need libraries that a plain install leaves out."""

import importlib.util

from trainer.errors import BadInput


def require_train_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("datasets", "peft", "torch", "trl")):
        raise BadInput("this needs the training libraries; install tunestack again, as tunestack[train]")
