"""Finds a row's images, however it gives them, and marks their places in its turns."""

import base64
import binascii
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os.path import abspath, isfile
from pathlib import Path
from typing import Any

from trainer.datasets.instructions import is_empty
from trainer.datasets.messages import IMAGE, WRITTEN_IMAGE, Message
from trainer.datasets.rows import BrokenRow, Row, column_name, keys_found
from trainer.datasets.turns import CONTENT_KEYS, as_list

FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
SUFFIXES = ".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"
PART_TYPES = "image", "image_url", "input_image"
# Where a part, or a cell of a Hugging Face data set, holds its image. Bytes win over their file's name.
KEYS = "bytes", "base64", "data", "image", "image_url", "source", "url", "path"
WAYS = "give a path beside the data, a data URL, or bytes in Parquet"


@dataclass(frozen=True)
class RowImage:
    """An image of a row, as bytes or as a file, that hasn't been decoded."""

    name: str
    """For errors: its path as written, or its place in the row."""
    content: bytes | None = None
    file: Path | None = None

    def beside(self, data: Path, root: Path) -> "RowImage":
        """Finds a path's file from the folder of `data`. It must be within `root`."""
        if self.content is not None:
            return self
        file = Path(abspath(data.parent / self.name.replace("\\", "/")))  # noqa: PTH100 (links stay)
        if Path(self.name).is_absolute() or not file.is_relative_to(abspath(root)):  # noqa: PTH100
            fix = "keep it in the data's folder, and give its path from the data file"
            raise BrokenRow(f"the image {self.name!r} wouldn't travel with the data; {fix}")
        if any(part.startswith(".") for part in file.relative_to(abspath(root)).parts):  # noqa: PTH100
            raise BrokenRow(
                f"the image {self.name!r} is hidden, so it wouldn't travel with the data; rename it"
            )
        if file.suffix.lower() not in SUFFIXES:
            raise BrokenRow(f"the image {self.name[:100]!r} doesn't end in {', '.join(SUFFIXES)}; {WAYS}")
        if not isfile(file):  # noqa: PTH113 (never raises)
            raise BrokenRow(f"the image {self.name[:200]!r} doesn't exist; give its path from the data file")
        return replace(self, file=file)

    def read(self) -> bytes:
        try:
            return self.file.read_bytes() if self.file else self.content or b""
        except PermissionError:
            raise BrokenRow(f"the image {self.name!r} can't be read; check its permissions") from None

    def size(self) -> tuple[int, int]:
        """Decodes only its header."""
        with self._opened() as image:
            return image.width, image.height

    def decode(self) -> Any:
        """Returns it upright and in RGB, with white behind what is transparent."""
        from PIL import Image, ImageOps

        with self._opened() as image:
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I;16"):  # which a conversion would clip to 8 bits
                image = image.convert("I").point(lambda value: value / 256).convert("L")
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        from PIL import Image, UnidentifiedImageError

        content = io.BytesIO(self.read())
        try:
            with warnings.catch_warnings(action="ignore"):
                yield Image.open(content, formats=FORMATS)
        except Exception as error:  # each decoder has errors of its own
            known = not isinstance(error, UnidentifiedImageError)
            cause = error if known else f"it is no {', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
            raise BrokenRow(f"the image {self.name!r} can't be read ({cause}); replace it") from None


def without_parts(record: Row, layout: dict[str, str]) -> tuple[Row, list[RowImage | None]]:
    """Puts a mark in place of each image part. Returns their images too; None if a column holds it."""
    found: list[RowImage | None] = []

    def marked(value: Any) -> Any:
        if isinstance(value, list):
            return [marked(each) for each in value]
        if not isinstance(value, dict):
            return value
        if value.get("type") in PART_TYPES:
            found.append(_picture(value, f"number {len(found) + 1}"))
            return {"type": "text", "text": IMAGE}
        return {
            key: marked(each) if column_name(key) in CONTENT_KEYS else each for key, each in value.items()
        }

    for part, key in layout.items():
        value = record[key]
        if part == "messages" and isinstance(value, str) and "image" in value:
            value = as_list(value, f"'{key}'")
        if part in ("messages", "prompt") and isinstance(value, list) and _has_parts(value):
            record = record | {key: marked(value)}
    return record, found


def placed(turns: list[Message], parts: list[RowImage | None], column: Any) -> list[RowImage]:
    """Returns the row's images in the order of their marks, and gives those of the column theirs.

    They go to the parts without an image, or else where the text says <image>, or else before the question.
    """
    listed = as_list(column, "the images") if isinstance(column, str) and column.startswith("[") else column
    cells = [cell for cell in (listed if isinstance(listed, list) else [listed]) if not is_empty(cell)]
    given = [each for n, cell in enumerate(cells, 1) if (each := _picture(cell, f"number {n}"))]
    if given and not parts:
        places = sum(turn["content"].count(WRITTEN_IMAGE) for turn in turns)
        for turn in turns:
            turn["content"] = turn["content"].replace(WRITTEN_IMAGE, IMAGE)
        if not places and (asked := next((turn for turn in turns if turn["role"] == "user"), None)):
            asked["content"], places = IMAGE * len(given) + asked["content"], len(given)
        parts = [None] * places
    if parts.count(None) != len(given):
        raise BrokenRow(
            f"its turns have a place for {parts.count(None)} image(s), and its column has {len(given)}; "
            "make them equally many"
        )
    if sum(turn["content"].count(IMAGE) for turn in turns if turn["role"] == "user") != len(parts):
        raise BrokenRow("has an image outside the user's turns; move it into one")
    rest = iter(given)
    return [part or next(rest) for part in parts]


def _has_parts(turns: list[Any]) -> bool:
    """Spares most rows a copy."""
    for turn in turns:
        if isinstance(turn, dict) and ("type" in turn or list in map(type, turn.values())):
            return True
    return False


def _picture(value: Any, name: str) -> RowImage | None:
    encoded = False
    while isinstance(value, dict):
        key = next((key for key in KEYS if not is_empty(value.get(key))), None)
        if key is None:
            stated = (name for name, each in value.items() if not is_empty(each))
            if rest := [name for name in stated if name not in ("type", "index", "detail")]:
                raise BrokenRow(f"has an image in an unknown form ({keys_found(rest)}); {WAYS}")
            return None
        value, encoded = value[key], key in ("base64", "data")
    if isinstance(value, bytes):
        return RowImage(name, value)
    if not isinstance(value, str):
        raise BrokenRow(f"has a {type(value).__name__} for an image; {WAYS}")
    value = value.strip()
    if encoded or value.startswith("data:"):
        try:
            return RowImage(name, base64.b64decode(value.rpartition(",")[2]))
        except (binascii.Error, ValueError):
            raise BrokenRow(f"the image {name!r} isn't in base64; encode it again") from None
    if re.match(r"\w+://", value):
        raise BrokenRow(f"the image {value[:100]!r} is a URL, and nothing is downloaded; {WAYS}")
    return RowImage(value)
