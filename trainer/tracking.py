"""Settings for transformers' own integrations with TensorBoard, Weights & Biases and MLflow."""

from __future__ import annotations

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainer import variables
from trainer.errors import BadInput, Problem
from trainer.recipe import Recipe
from trainer.run_folder import RunFolder, copy_files


def prepare(recipe: Recipe, folder: RunFolder, scratch: Path) -> dict[str, Any]:
    """Set the trackers' variables, and return their arguments of TRL's config."""
    arguments = recipe.trl_arguments
    trackers = [name for name in arguments.get("report_to", []) if name != "none"]
    problems = [
        f"{name} isn't installed; install it, or remove it" for name in trackers if not find_spec(name)
    ]
    if "mlflow" in trackers and not os.environ.get("MLFLOW_TRACKING_URI"):
        problems.append("mlflow needs a server; set MLFLOW_TRACKING_URI in env_vars")
    if problems:
        raise BadInput(*(Problem(message, "trl.report_to") for message in problems))
    run = os.environ.get(variables.RUN) or folder.path.name
    defaults = {
        "TENSORBOARD_LOGGING_DIR": str(scratch / "tensorboard"),  # it appends, so not on a bucket
        "WANDB_DIR": str(scratch),
        "WANDB_RESUME": "allow",  # all attempts are one run there
        "WANDB_RUN_ID": hashlib.sha256(run.encode()).hexdigest()[:16],
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    return {"report_to": trackers, "run_name": arguments.get("run_name", run)}


def copy_events(folder: RunFolder, scratch: Path) -> None:
    copy_files(scratch / "tensorboard", folder.path / "tensorboard")
