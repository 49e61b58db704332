"""Converts a model's vision tower, and makes llama.cpp cut images up as the model's processor does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.sources.locations import ModelSource
from trainer.tokenize.image_encoder import ImageEncoder
from tunestack.results.gguf.convert import Overrides, convert_projector


@dataclass(frozen=True)
class Projector:
    """The second GGUF file of a model that sees."""

    file: Path
    padding: tuple[str, str]
    """The white space that the processor puts before and after an image."""
    options: list[str]
    """For llama-server."""


def make_projector(model: Path, tokenizer: Any, name: str, precision: str) -> Projector:
    image_encoder = ImageEncoder.find([ModelSource(str(model))], tokenizer, {}, model)
    if not image_encoder:
        raise BadInput("the model has no processor of images")
    text, images = tokenizer.decode(image_encoder.blank["input_ids"]), image_encoder.processor.image_processor
    padding = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
    whole = getattr(images, "do_image_splitting", None) is False  # Tiles of no size are no tiles.
    overrides = Overrides({"clip.vision.preproc_image_size": 0} if whole else {})
    return Projector(convert_projector(model, name, overrides, precision), padding, _size_options(images))


def _size_options(images: Any) -> list[str]:
    """Qwen's processors bound an image's pixels, and llama.cpp its tokens."""
    size = dict(getattr(images, "size", None) or {})
    if not (getattr(images, "merge_size", None) and {"shortest_edge", "longest_edge"} <= size.keys()):
        return []
    pixels = (images.patch_size * images.merge_size) ** 2  # of one token
    fewest, most = (str(max(1, size[key] // pixels)) for key in ("shortest_edge", "longest_edge"))
    return ["--image-min-tokens", fewest, "--image-max-tokens", most]
