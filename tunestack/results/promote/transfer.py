"""Copies a promoted model into an environment's storage, whole or not at all, and reads one back."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from stacks.cloud.errors import CloudError
from stacks.cloud.storage import EnvironmentStorage, StoredFolder, open_storage
from stacks.config.target import Target
from trainer.runs.folder import in_parallel, parse_json, write_json
from trainer.spec.promoted import DIGEST, MODEL_JSON, PROMOTED, PromotedModel, digest_in, promoted_path

UNFINISHED = "unfinished"  # in a model's folder, from before its first file until after its last
ABANDONED_SECONDS = 24 * 3600


@contextmanager
def stored(target: Target, model: PromotedModel, files: Mapping[str, Path], scratch: Path) -> Iterator[None]:
    """Stores the model, and takes it away again unless the block succeeds.

    A model that was there before is only mended, and stays. One that a killed command began is completed.
    """
    path, record, sign = promoted_path(model.pin), scratch / MODEL_JSON, scratch / UNFINISHED
    write_json(record, model.as_json())
    sign.write_text("tunestack promote removes this folder once it has been like this for a day.\n")
    is_ours = is_whole = False
    try:
        with open_storage(target, writable=True) as storage:
            _remove_abandoned(storage)
            present = storage.folder(path).sizes()
            if is_ours := not present or (UNFINISHED in present and MODEL_JSON not in present):
                storage.folder(path).upload(UNFINISHED, sign)
            _copy(storage, path, files)
            is_whole = True
            _copy(storage, path, {MODEL_JSON: record})
            storage.folder(path).remove([UNFINISHED])
        yield
    except BaseException:
        if is_ours:
            _take_back(target, path, is_whole)
        raise


def _copy(storage: EnvironmentStorage, path: str, files: Mapping[str, Path]) -> None:
    before = storage.folder(path)
    lacking = [name for name, file in files.items() if not before.holds(name, file)]
    if len(lacking) > 1:
        gib = sum(files[name].stat().st_size for name in lacking) / 2**30
        print(f"Copying {len(lacking)} files ({gib:,.2f} GiB) to {before}", file=sys.stderr)
    for name in lacking:  # Each large one goes in several slices at once.
        before.upload(name, files[name])
    after = storage.folder(path)
    if wrong := [name for name in lacking if not after.holds(name, files[name])]:
        raise CloudError(f"{after}{wrong[0]} isn't what was sent; try again")


def _take_back(target: Target, path: str, wrote_record: bool) -> None:
    """Opens the storage anew, since a transfer that was cut off leaves its connection out of step."""
    try:
        with open_storage(target, writable=True) as storage:
            folder = storage.folder(path)
            names = folder.sizes()
            if wrote_record or MODEL_JSON not in names:  # or else another command has completed it
                _remove(folder, names)
    except CloudError as error:
        later = "a later `promote` completes or removes it"
        print(f"warning: {path}/ is left unfinished, and {later}: {error}", file=sys.stderr)


def _remove(folder: StoredFolder, names: Mapping[str, int]) -> None:
    """The record goes first and the sign last, so that what is left at any time is known for unfinished."""
    folder.remove(sorted(names, key=lambda name: (name != MODEL_JSON, name == UNFINISHED)))


def _remove_abandoned(storage: EnvironmentStorage) -> None:
    for name in storage.folder(PROMOTED).sizes():
        if found := re.fullmatch(f"({DIGEST})/{UNFINISHED}", name):
            folder = storage.folder(promoted_path(found[1]))
            if (
                MODEL_JSON not in (names := folder.sizes())
                and (folder.age(UNFINISHED) or 0) > ABANDONED_SECONDS
            ):
                print(f"Removing {folder}, which an earlier `promote` left unfinished", file=sys.stderr)
                _remove(folder, names)


def stored_model(storage: EnvironmentStorage, pin: str) -> PromotedModel | None:
    """Takes a pin or its digest. Returns None if the record is missing or damaged."""
    try:
        model = PromotedModel.model_validate(parse_json(storage.folder(promoted_path(pin)).read(MODEL_JSON)))
    except ValidationError:
        return None
    return model if model.digest == digest_in(pin) else None


def download(folder: StoredFolder, sizes: Mapping[str, int], target: Path) -> None:
    """A file that isn't there is left out."""

    def one(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if not folder.download(name, target / name, sizes[name]):
            (target / name).unlink(missing_ok=True)

    print(f"Fetching {len(sizes)} files of {folder}", file=sys.stderr)
    in_parallel(one, sizes)
