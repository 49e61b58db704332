"""Lists the files that the trainer's image is built from, and derives the image's tag from them."""

import hashlib
from functools import cache
from pathlib import Path

import trainer

CONTEXT = Path(trainer.__file__).parent


def image_files() -> dict[str, Path]:
    """Returns the build context's files by their paths in it, without caches, hidden files and `local/`."""
    files = {path.relative_to(CONTEXT): path for path in sorted(CONTEXT.rglob("*")) if path.is_file()}
    return {
        name.as_posix(): path
        for name, path in files.items()
        if name.parts[0] != "local"
        and not any(part == "__pycache__" or part.startswith(".") for part in name.parts)
    }


@cache
def image_tag() -> str:
    """Returns a digest of the build context, so that a tag always means the same files."""
    digest = hashlib.sha256()
    for name, path in image_files().items():
        digest.update(name.encode() + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
