"""Reads a model's positions and width from its config, and works out how long a row may be."""

from collections.abc import Mapping
from typing import Any

from trainer.spec import Settings
from trainer.spec.tasks import COMPLETION_TOKENS

UNLIMITED = 2**31
TEXT_ROW_TOKENS = 2048  # Plain text is split into rows of this length, unless train.max_length is set.


def positions_of(config: Mapping[str, Any]) -> int:
    """Returns the longest sequence that a model's config.json says it can take."""
    text = config.get("text_config") or config
    positions = text.get("max_position_embeddings") or text.get("n_positions") or UNLIMITED
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn":
        scaled = (rope.get("original_max_position_embeddings") or positions) * (rope.get("factor") or 1)
        return max(positions, int(scaled))
    return int(positions)


def width_of(config: Mapping[str, Any]) -> int | None:
    text = config.get("text_config") or config
    return text.get("hidden_size") or text.get("n_embd")


def sampled_tokens(settings: Settings) -> int:
    """Returns the most tokens that training adds to a row."""
    if not settings.task_spec.samples:
        return 0
    return int(settings.trl_arguments.get("max_completion_length", COMPLETION_TOKENS))


def row_limit(settings: Settings, positions: int) -> int:
    """Returns the tokens of the longest whole row. `train.max_length` may go beyond the model's word."""
    return max(positions - sampled_tokens(settings), settings.train.max_length or 2)


def text_row_tokens(max_length: int | None, positions: int) -> int:
    return max_length or min(TEXT_ROW_TOKENS, positions)


def too_long(settings: Settings, positions: int) -> str:
    """Returns the error for a row that is beyond `row_limit`."""
    beside = ", beside trl.max_completion_length" if settings.task_spec.samples else ""
    limit = row_limit(settings, positions)
    return (
        f"is longer than the {limit:,} tokens that the model can take{beside}; shorten it, choose a model "
        f"with a longer context, or set `train.max_length: {limit}` to cut or drop such rows"
    )
