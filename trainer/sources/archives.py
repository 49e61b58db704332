"""Packs data with its images into the one file that travels to a cluster, and unpacks it there."""

import hashlib
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from trainer.errors import BadInput, Problem
from trainer.sources import scratch

SUFFIX = ".tunestack.zip"  # after the name of the file or folder that it holds


def pack(path: Path, files: Mapping[str, Path], folder: Path) -> Path:
    """Writes the archive of `path` into `folder`. `files` are by their names within it, or beside it."""
    archive, inside = folder / name_of(path), "" if path.is_file() else f"{path.name}/"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w") as packed:  # Images don't compress.
        for name, file in files.items():
            with (
                file.open("rb") as source,
                packed.open(zipfile.ZipInfo(inside + name), "w", force_zip64=True) as member,
            ):
                shutil.copyfileobj(source, member)
    return archive


def name_of(path: Path) -> str:
    return path.name + SUFFIX


def unpacked(archive: Path) -> Path:
    """Returns the file or folder, unpacked once on each node. An archive's path stands for its content."""
    folder = scratch() / "archives" / hashlib.sha256(bytes(archive)).hexdigest()[:24]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            try:
                with zipfile.ZipFile(archive) as packed:
                    packed.extractall(folder.with_suffix(".part"))
            except zipfile.BadZipFile as error:
                message = f"is damaged ({error}); remove it, and deploy the run again"
                raise BadInput(Problem(message, file=str(archive))) from None
            folder.with_suffix(".part").rename(folder)
    return folder / archive.name.removesuffix(SUFFIX)
