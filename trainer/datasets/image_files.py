"""Lists the image files that a location's rows name. They count in a run's id, and travel with its data."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.datasets.images import SUFFIXES, RowImage
from trainer.datasets.rows import BrokenRow
from trainer.datasets.schemas import ExampleBuilder
from trainer.errors import BadInput
from trainer.spec import Recipe
from trainer.spec.data import Columns

if TYPE_CHECKING:
    from trainer.datasets.files import DataFile


def image_files(recipe: Recipe, location: str, path: Path) -> tuple[str, ...]:
    """Returns their paths from the folder `path`, or from the file's folder. A broken row names none."""
    data, root = recipe.data, path if path.is_dir() else path.parent
    entries = [
        (key, source) for key in ("train", "eval") for source in data.sources(key) if source.path == location
    ]
    if not entries or "images" not in recipe.task_spec.kind.further_parts or not _holds_images(root):
        return ()
    from trainer.datasets.files import listing  # which takes pyarrow

    found, trained_on = set(), any(key == "train" for key, _ in entries)
    for key, source in entries:
        with suppress(BadInput):
            for file in listing(str(path), key, 0, trained_on, data.encoding_of(source)).files:
                state = file.path.stat()
                changed = state.st_size, state.st_mtime_ns
                named = data.columns_of(source), data.ignore_columns, data.prompt_of(source)
                for picture in _named_in(file, recipe.task, *named, changed):
                    with suppress(BrokenRow):
                        found.add(os.path.relpath(str(picture.beside(file.path, root).file), root))
    return tuple(sorted(Path(name).as_posix() for name in found))


def _holds_images(folder: Path) -> bool:
    """Spares most data a reading."""
    for _, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if any(name.lower().endswith(SUFFIXES) for name in names):
            return True
    return False


@lru_cache(16)
def _named_in(
    file: "DataFile", task: str, columns: Columns, ignored: tuple[str, ...], prompt: str | None, _: object
) -> set[RowImage]:
    builder, found = ExampleBuilder(task, columns, ignored, prompt), set()
    for _, record in file.records(builder.is_header, builder.named):
        with suppress(BrokenRow):
            for example in () if isinstance(record, BrokenRow) else builder.examples(builder.kept(record)):
                found |= {picture for picture in example.images if picture.content is None}
    return found
