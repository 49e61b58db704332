"""Encodes a run's settings for Terraform's state, so that a review can show which have changed."""

import base64
import json
from typing import Any

from stacks.config.document import flattened
from stacks.config.run import Run


def encode(run: Run) -> str:
    """Returns the run's keys in base64, in which Terraform finds nothing to evaluate."""
    stated = run.experiment.model_dump(mode="json", exclude_defaults=True, exclude={"environments", "sweep"})
    keys = flattened(stated)
    keys |= {f"content of {location}": found.digest[:8] for location, found in run.inputs.items()}
    if run.parent:
        parent = run.parent.result_keys
        keys |= {f"parent.{key}": value[:8] if key == "code" else value for key, value in parent.items()}
    named = run.reward_parents | run.data_parents
    keys |= {f"run of {location}": parent.runs[0].id for location, parent in named.items()}
    return base64.b64encode(json.dumps(keys, sort_keys=True).encode()).decode()


def decode(text: str | None) -> dict[str, Any]:
    return dict(json.loads(base64.b64decode(text))) if text else {}
