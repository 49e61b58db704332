"""Sets up transformers' own integrations with TensorBoard, Weights & Biases and MLflow."""

import hashlib
import os
import secrets
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations.integration_utils import get_reporting_integration_callbacks

from trainer import variables
from trainer.errors import BadInput, Problem
from trainer.runs.folder import TENSORBOARD, RunFolder
from trainer.spec import Recipe
from trainer.storage.base import DiskStorage

COPY_SECONDS = 60
# It is measured with the reference's own tokens as context, so it reads far higher than answers score.
MISLEADING = "mean_token_accuracy"


def wandb_run_id(folder: RunFolder, resumed: dict[str, Any]) -> str:
    """Returns the folder's own id in W&B, since a rehearsal has the same run id as the run on the cluster.

    `resumed` is the checkpoint's description. The first release recorded none, and hashed the run's id.
    """
    earlier = folder.description() or resumed
    if not earlier:
        return secrets.token_hex(8)
    return earlier.get("wandb_run_id") or hashlib.sha256(_name(folder).encode()).hexdigest()[:16]


def _name(folder: RunFolder) -> str:
    return os.environ.get(variables.RUN) or folder.path.name


def prepare(recipe: Recipe, folder: RunFolder, scratch: Path, wandb_id: str) -> dict[str, Any]:
    """Sets the trackers' variables, and returns their arguments of TRL's config."""
    arguments = recipe.trl_arguments
    trackers = [name for name in arguments.get("report_to", []) if name != "none"]
    problems = [
        f"{name} isn't installed; install it, or remove it" for name in trackers if not find_spec(name)
    ]
    if "mlflow" in trackers and not os.environ.get("MLFLOW_TRACKING_URI"):
        problems.append("mlflow needs a server; set MLFLOW_TRACKING_URI in env_vars")
    if "wandb" in trackers and not _wandb_can_report():
        problems.append("wandb needs a key; list WANDB_API_KEY under `secrets`, or here run `wandb login`")
    if problems:
        raise BadInput(*(Problem(message, "trl.report_to") for message in problems))
    defaults = {
        "TENSORBOARD_LOGGING_DIR": str(scratch / TENSORBOARD),
        "WANDB_DIR": str(scratch),
        "WANDB_RESUME": "allow",  # all attempts are one run there
        "WANDB_RUN_ID": wandb_id,
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    return {"report_to": trackers, "run_name": arguments.get("run_name", _name(folder))}


def _wandb_can_report() -> bool:
    if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return True
    has_login = Path(os.environ.get("NETRC") or Path.home() / ".netrc").exists()
    return has_login or any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")))


def hide_token_accuracy(logs: dict[str, float]) -> None:
    for name in MISLEADING, f"eval_{MISLEADING}":
        logs.pop(name, None)


def pop_trackers(trainer: Trainer) -> list[TrainerCallback]:
    kinds = get_reporting_integration_callbacks(trainer.args.report_to)
    return list(filter(None, map(trainer.pop_callback, kinds)))


class EventCopier(TrainerCallback):
    """The callback that copies TensorBoard's event files to the run folder, as a bucket can't append."""

    def __init__(self, folder: RunFolder, scratch: Path) -> None:
        self.source, self.storage, self.copy_at = scratch / TENSORBOARD, DiskStorage(folder), 0.0

    def on_log(self, *_: Any, **__: Any) -> None:
        if time.monotonic() >= self.copy_at:
            self.copy()

    def copy(self) -> None:
        self.storage.put_all(TENSORBOARD, self.source)
        self.copy_at = time.monotonic() + COPY_SECONDS


def finish() -> None:
    """Ends the W&B run. Transformers ends the other trackers' runs itself."""
    if wandb := sys.modules.get("wandb"):
        wandb.finish()
