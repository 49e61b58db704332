"""Turns images into tokens and pixels, with the model's own processor."""

import copy
import hashlib
import inspect
import json
import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from trainer.datasets.images import RowImage
from trainer.datasets.rows import BrokenRow, Row
from trainer.errors import BadInput, Problem, suggest
from trainer.runs.folder import read_json
from trainer.sources.locations import ModelSource

HASHES = "image_hashes"  # the column of a prepared row that names its images
OWN_FILE, IMAGE_FILE = "processor_config.json", "preprocessor_config.json"
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"
Size = tuple[int, int]


class HasImages(Exception):
    """The signal that a row has images, so a processor is needed. Its arguments are the file and line."""


@dataclass(frozen=True)
class ExpandedText:
    """A text in which each image's one token has become as many as the model takes for it."""

    text: str
    images: list[tuple[str, int]] = field(default_factory=list)
    """Each one's hash, and where it begins."""
    growth: list[tuple[int, int]] = field(default_factory=list)
    """Where each one was before, and the characters that it has added."""

    def moved(self, span: tuple[int, int]) -> tuple[int, int]:
        """Returns where a span of the earlier text, without an image in it, is now."""
        shift = sum(added for at, added in self.growth if at < span[0])
        return span[0] + shift, span[1] + shift


class ImageEncoder:
    """Turns images into placeholder tokens and pixel tensors, with the model's own processor."""

    def __init__(self, processor: Any, options: dict[str, Any], folder: Path) -> None:
        """`folder` is where the images are kept, by their hashes."""
        self.processor, self.options, self.folder = processor, options, folder
        self._kept: Path | zipfile.Path = folder
        self.token: str = processor.image_token
        self._sizes: dict[str, Size] = {}
        self._texts: dict[tuple[Size, ...], list[str]] = {}

    @classmethod
    def find(
        cls, sources: Sequence[ModelSource], tokenizer: Any, options: dict[str, Any], folder: Path
    ) -> "ImageEncoder | None":
        """Loads the first processor of images that these sources have. `options` are `images.processor`."""
        found = (_load(source, tokenizer, options) for source in sources)
        return next((cls(processor, options, folder) for processor in found if processor), None)

    def keep(self, picture: RowImage) -> tuple[str, Size]:
        """Checks the image, and returns the hash by which it can be opened, and its size."""
        name = hashlib.sha256(content := picture.read()).hexdigest()
        if name not in self._sizes:
            self._sizes[name] = picture.decode().size
            self.folder.mkdir(exist_ok=True)
            own = self.folder / f"{name}.{os.getpid()}"  # Another worker may be keeping the same image.
            if picture.file:
                own.symlink_to(picture.file.absolute())
            else:
                own.write_bytes(content)
            own.replace(self.folder / name)
        return name, self._sizes[name]

    @property
    def count(self) -> int:
        """Of the images that are kept."""
        return len(self._sizes)

    def kept_after(self, count: int) -> dict[str, Size]:
        """Returns the sizes of the images that were kept after the first `count`."""
        return dict(islice(reversed(self._sizes.items()), self.count - count))

    def adopt(self, sizes: dict[str, Size]) -> None:
        """Counts as kept the images that another process has put into the folder."""
        self._sizes.update(sizes)

    def pack(self, archive: Path, names: Iterable[str] | None = None) -> None:
        """Writes these of the kept images, or all, into one file."""
        with zipfile.ZipFile(archive, "w") as packed:
            for name in sorted(self._sizes if names is None else names):
                packed.writestr(zipfile.ZipInfo(name), self._content(name))

    def reading(self, archive: zipfile.Path) -> "ImageEncoder":
        """Returns a copy that takes the images from what `pack` wrote."""
        other = copy.copy(self)
        other._kept = archive
        return other

    def expand(self, text: str, pictures: Sequence[RowImage]) -> ExpandedText:
        """`text` is a chat template's, which writes one token for each image."""
        pieces = text.split(self.token)
        if len(pieces) - 1 != len(pictures):
            fix = "set data.chat_template to one that places images"
            if len(pieces) > len(pictures):
                fix = "give the image, or remove that text"
            written = f"the template's text has {len(pieces) - 1} of {self.token}"
            raise BrokenRow(f"has {len(pictures)} image(s), but {written}; {fix}")
        kept = [self.keep(picture) for picture in pictures]
        sizes = tuple(size for _, size in kept)
        if sizes not in self._texts:
            self._texts[sizes] = self._written_out([name for name, _ in kept]) if kept else []
        text, images, growth = pieces[0], [], list[tuple[int, int]]()
        for (name, _), tokens, piece in zip(kept, self._texts[sizes], pieces[1:], strict=True):
            images.append((name, len(text)))
            growth.append((len(text) - sum(added for _, added in growth), len(tokens) - len(self.token)))
            text += tokens + piece
        return ExpandedText(text, images, growth)

    def inputs(self, input_ids: Any, images: Sequence[Sequence[str]]) -> dict[str, Any]:
        """Returns what the model takes beside a batch's tokens. `images` has the hashes of each row's."""
        if not any(images):
            return {name: torch.zeros_like(input_ids) for name in self._token_types}
        found = self._process([[self._open(name) for name in row] for row in images if row])
        ids, _ = found.pop("input_ids"), found.pop("attention_mask", None)
        for name in found.keys() & TOKEN_TYPES:
            found[name] = torch.isin(input_ids, ids[found[name] > 0].to(input_ids.device)).long()
        return dict(found)

    @cached_property
    def blank(self) -> Row:
        """A row with only an empty image, for a batch without images that has to run the vision tower."""
        return {"input_ids": self._of_blank["input_ids"][0].tolist(), HASHES: [""]}

    def save_options(self, folder: Path) -> None:
        """Writes `images.processor` into the processor's files in this folder."""
        own, of_images = _split(type(self.processor), self.options)
        whole, apart = read_json(folder / OWN_FILE), read_json(folder / IMAGE_FILE)
        if whole and "image_processor" in whole:
            own["image_processor"] = whole["image_processor"] | of_images
        for name, earlier, changes in (OWN_FILE, whole, own), (IMAGE_FILE, apart, apart and of_images):
            if changes:
                (folder / name).write_text(json.dumps((earlier or {}) | changes, indent=2))

    @cached_property
    def _of_blank(self) -> Any:
        return self._process([[self._open("")]])

    @property
    def _token_types(self) -> set[str]:
        return set(self._of_blank.keys() & TOKEN_TYPES)

    def _open(self, name: str) -> Any:
        if not name:
            return Image.new("RGB", (64, 64), "white")
        return RowImage(name, self._content(name)).decode()

    def _content(self, name: str) -> bytes:
        file = self._kept / name
        content = file.read_bytes() if file.exists() else b""
        if hashlib.sha256(content).hexdigest() != name:
            raise BadInput(
                Problem("changed while the rows were read; start again", file=os.path.realpath(str(file)))
            )
        return content

    def _process(self, images: list[list[Any]], **options: Any) -> Any:
        texts = [self.token * len(row) for row in images]
        return self.processor(
            text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt", **options
        )

    def _written_out(self, names: list[str]) -> list[str]:
        try:
            found = self._process([list(map(self._open, names))], return_text_replacement_offsets=True)
        except (ValueError, TypeError, KeyError) as error:
            fix = "check its size" + (", and images.processor" if self.options else "")
            raise BrokenRow(f"the model's processor refuses an image ({error}); {fix}") from None
        if not found.get("text_replacement_offsets"):
            name = type(self.processor).__name__
            raise BadInput(
                Problem(f"its {name} doesn't say which tokens an image becomes; use another model", "model")
            )
        return [each["replacement"] for each in found["text_replacement_offsets"][0]]


def stored_state(folder: Path) -> str:
    """Returns a hash that changes if one of the files that are kept here as links does."""
    states = (file.stat() for file in sorted(folder.glob("*")) if file.exists())
    return hashlib.sha256(repr([(each.st_size, each.st_mtime_ns) for each in states]).encode()).hexdigest()


def _load(source: ModelSource, tokenizer: Any, options: dict[str, Any]) -> Any:
    """Builds the processor from its parts, less those for video and sound, which need further libraries."""
    where: dict[str, Any] = {"revision": source.revision}
    try:
        of_images = transformers.ImageProcessingMixin.get_image_processor_dict(source.path, **where)[0]
    except OSError:
        return None
    stated = transformers.ProcessorMixin.get_processor_dict(source.path, **where)[0]
    name = stated.get("processor_class") or of_images.get("processor_class") or ""
    kind: Any = PixtralProcessor if name == "PixtralProcessor" else getattr(transformers, name, None)
    try:
        if not kind or "image_processor" not in kind.get_attributes():
            return None
        image_processor = AutoImageProcessor.from_pretrained(source.path, backend="pil", **where)
    except ImportError:
        message = (
            f"its {name} needs a library, such as torchvision, that the trainer lacks; use another model"
        )
        raise BadInput(Problem(message, "model")) from None
    own, changes = _split(kind, options)
    known = {*image_processor.to_dict(), *image_processor.valid_kwargs.__annotations__}
    if unknown := sorted(changes.keys() - known):
        message = f"the model's processor has no setting '{unknown[0]}'; {suggest(unknown[0], known)}"
        raise BadInput(Problem(message, "images.processor"))

    class ImagesOnly(kind):  # type: ignore[misc]
        """The model's processor without its parts for video and sound."""

        @classmethod
        def get_attributes(cls) -> Any:
            return kind.get_attributes()

        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """Lets the other parts be None."""

    ImagesOnly.__name__ = kind.__name__
    parts = dict.fromkeys(kind.get_attributes())
    parts["tokenizer"] = copy.deepcopy(tokenizer)  # it may add tokens
    try:
        parts["image_processor"] = type(image_processor).from_dict(of_images | changes)
    except (ValueError, TypeError) as error:
        raise BadInput(Problem(str(error), "images.processor")) from None
    return ImagesOnly(**_split(kind, stated)[0] | own | parts)


def _split(kind: type, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings that are the processor's own, and the rest."""
    names = inspect.signature(kind).parameters.keys() - {"chat_template", "tokenizer", "image_processor"}
    own = {key: value for key, value in settings.items() if key in names}
    return own, {key: value for key, value in settings.items() if key not in own}


class PixtralProcessor(ProcessorMixin):
    """A stand-in for transformers' processor of Pixtral and Mistral 3, for images alone."""

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        patch_size: int = 16,
        spatial_merge_size: int = 1,
        image_token: str = "[IMG]",
        image_break_token: str = "[IMG_BREAK]",
        image_end_token: str = "[IMG_END]",
    ) -> None:
        self.side = patch_size * spatial_merge_size  # of the square that one token stands for
        self.image_token, self.row_end, self.end = image_token, image_break_token, image_end_token
        image_processor.patch_size = self.side
        super().__init__(image_processor, tokenizer)  # type: ignore[no-untyped-call]

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int, **_: Any) -> str:
        rows, columns = (int(pixels) // self.side for pixels in image_inputs["image_sizes"][image_idx])
        return self.row_end.join([self.image_token * columns] * rows) + self.end
