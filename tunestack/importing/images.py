"""Converts LLaMA-Factory's settings of the vision tower, and of the images' size."""

import re

from tunestack.importing.draft import Draft
from tunestack.importing.tool_config import ToolConfig

COUNTS_PIXELS = re.compile(r"qwen[\d._-]*vl|qwen3[._]5", re.I)  # the models whose processor has such limits
LIMITS = {"image_max_pixels": "max_pixels", "image_min_pixels": "min_pixels"}


def convert(config: ToolConfig, draft: Draft) -> None:
    """Converts them. The model must be set already."""
    trains_tower = not config.take("freeze_vision_tower", bool, True)
    draft.set("images.train_tower", trains_tower or None, config, "freeze_vision_tower")
    key = "freeze_multi_modal_projector"
    if config.maybe(key, bool) == trains_tower:
        state = "trained" if trains_tower else "frozen"
        config.leave(key, f"the projector is {state} with the tower; see images.train_tower")
    if config.take("freeze_language_model", bool, False):
        config.leave("freeze_language_model", "the language model is always trained")
    if COUNTS_PIXELS.search(draft.get("model")):
        limits = {ours: n for theirs, ours in LIMITS.items() if (n := config.maybe(theirs, int))}
        draft.set("images.processor", limits or None, config, "image_max_pixels")
