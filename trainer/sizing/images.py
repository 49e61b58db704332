"""Estimates what images cost: the tokens that each becomes, and the vision tower's memory and arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

KEPT_PER_WIDTH = 16  # values that a layer keeps of each patch for the backward pass, over its width
FRAME_TOKENS = 4  # around an image, or a tile of it


@dataclass(frozen=True)
class VisionTower:
    """A vision tower's sizes."""

    hidden: int
    layers: int
    patches_per_token: float

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "VisionTower":
        """Reads a model's config. Sizes that it doesn't state are taken for SigLIP 400M's."""
        vision = config.get("vision_config") or {}
        stated = {**config, **vision}
        keys = "scale_factor", "spatial_merge_size", "pooling_kernel_size"
        merged = next((stated[key] for key in keys if stated.get(key)), 4) ** 2
        hidden = vision.get("embed_dim") or vision.get("hidden_size") or 1152
        return cls(hidden, vision.get("num_hidden_layers") or vision.get("depth") or 27, merged)

    def activations(self, tokens: int, width: int, trained: bool, recomputed: bool) -> float:
        """Sizes a micro-batch that is all images. A frozen tower holds one layer's values at a time."""
        kept = self.layers * (1 if recomputed else KEPT_PER_WIDTH) if trained else 0
        return tokens * self.patches_per_token * self.hidden * width * (KEPT_PER_WIDTH + kept)

    def adapter_parameters(self, rank: int) -> int:
        """Estimates those of an adapter on all its layers, whose MLP is four times as wide."""
        return 18 * rank * self.hidden * self.layers

    def flops(self, tokens: float, trained: bool) -> float:
        return tokens * self.patches_per_token * 24 * self.hidden**2 * self.layers * (3 if trained else 1)


def image_tokens(settings: Mapping[str, Any], width: int, height: int) -> int | None:
    """Estimates an image's tokens from its processor's `settings`. Returns None for an unknown processor."""
    kind, size = str(settings.get("processor_class")), settings.get("size") or {}
    if kind.startswith(("Idefics3", "SmolVLM")):
        tile = (settings.get("max_image_size") or {}).get("longest_edge", 364)
        scale = size.get("longest_edge", 4 * tile) / max(width, height)
        tiles = math.ceil(int(width * scale) / tile) * math.ceil(int(height * scale) / tile)
        tiles = tiles + 1 if tiles > 1 and settings.get("do_image_splitting", True) else 1
        return int(tiles * (settings.get("image_seq_len", 169) + FRAME_TOKENS))
    if kind.startswith("Qwen"):
        least = settings.get("min_pixels") or size.get("shortest_edge", 56**2)
        most = settings.get("max_pixels") or size.get("longest_edge", 28**2 * 1280)
        side = settings.get("patch_size", 14) * settings.get("merge_size", 2)
        return int(min(max(width * height, least), most) // side**2 + FRAME_TOKENS)
    if kind.startswith("Gemma"):
        return int(settings.get("max_soft_tokens") or settings.get("image_seq_length", 256)) + FRAME_TOKENS
    if kind.startswith("Pixtral") and isinstance(patch := settings.get("patch_size", 16), int):
        shrunk = max(1, max(width, height) / size.get("longest_edge", 1024))
        side = patch * settings.get("spatial_merge_size", 1) * shrunk
        return int((math.ceil(width / side) + 1) * math.ceil(height / side))
    return None
