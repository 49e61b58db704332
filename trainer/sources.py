"""From a location, as the user wrote it, to files on this machine or a pinned model on the hub."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from trainer import variables
from trainer.errors import BadInput, Problem

TOKEN_FIX = "set HF_TOKEN (on a cluster: list it under `secrets`, then `tunestack secret set HF_TOKEN`)"


@dataclass(frozen=True)
class ModelSource:
    path: str
    """A folder or a hub id, for `from_pretrained`."""
    revision: str | None = None
    """The hub's commit; None for a folder."""
    name: str = ""
    """As the user wrote it."""


def scratch() -> Path:
    """A folder on local disk, which the ranks of one node share."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunestack"
    return Path(os.environ.get(variables.SCRATCH) or cache)


def local_path(location: str, key: str = "train") -> Path:
    """The file or folder at a location, downloaded if need be. `key` picks a hub data set's default split."""
    path = variables.mounted(location)
    if path is None:
        if location.startswith("gs://"):
            return _download_from_bucket(location)
        if location.startswith("hf://"):
            from trainer.hub_datasets import download

            return download(location, key)
        if "://" in location:
            raise BadInput(Problem("can't be reached from here; use a path, gs:// or hf://", file=location))
        path = Path(location).expanduser()
    if not path.exists():
        raise BadInput(Problem("there is no such file or folder", file=location))
    return path


def resolve_model(model: str, revision: str | None = None) -> ModelSource:
    """Find a model without loading it. `revision`, a resumed run's commit, wins over `id@revision`."""
    hub_id = model.removeprefix("hf://")
    if (
        variables.mounted(model)
        or "://" in hub_id
        or model.startswith(("/", ".", "~"))
        or Path(model).is_dir()
    ):
        folder = local_path(model)
        if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
            raise BadInput(Problem(f"'{model}' has no config.json; name a saved model's folder", "model"))
        return ModelSource(str(folder), None, model)

    from huggingface_hub import errors, hf_hub_download

    hub_id, _, written = hub_id.partition("@")
    revision = revision or written or None
    with hub_errors("model", model):
        try:
            config = hf_hub_download(hub_id, "config.json", revision=revision)
        except errors.RemoteEntryNotFoundError:
            config = hf_hub_download(hub_id, "adapter_config.json", revision=revision)
    return ModelSource(hub_id, Path(config).parent.name, model)  # the cache's snapshots/COMMIT/


@contextmanager
def hub_errors(key: str, name: str) -> Iterator[None]:
    """Turn the hub's refusals into bad input. An outage stays an error that a restart may get past."""
    from huggingface_hub import errors, get_token

    try:
        yield
    except errors.HFValidationError:
        message = f"'{name}' is neither a folder nor a hub id, which looks like org/name"
        raise BadInput(Problem(message, key)) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if not isinstance(answer, errors.HfHubHTTPError) or answer.response.status_code not in (
            401,
            403,
            404,
        ):
            raise
        access = "check that HF_TOKEN's account may read it" if get_token() else TOKEN_FIX
        if isinstance(answer, errors.GatedRepoError):
            message = f"'{name}' is gated: accept its terms on its hub page, and {access}"
        elif isinstance(answer, errors.RevisionNotFoundError):
            message = f"'{name}' has no such revision; name a branch, tag or commit after the @"
        elif isinstance(answer, errors.RemoteEntryNotFoundError) and key == "model":
            message = f"'{name}' has no config.json; name a model in transformers' format"
        else:
            message = f"the hub has no '{name}'; check the spelling or, if it is private, {access}"
        raise BadInput(Problem(message, key)) from None


def _download_from_bucket(location: str) -> Path:
    from google.api_core import exceptions
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud import storage

    def refuse(message: str) -> BadInput:
        return BadInput(Problem(message, file=location))

    bucket, _, name = location.removeprefix("gs://").rstrip("/").partition("/")
    if not bucket:
        raise refuse("names no bucket; write gs://BUCKET/PATH")
    inside = f"{name}/" if name else ""
    try:
        listed = [
            b for b in storage.Client(project=None).list_blobs(bucket, prefix=name) if b.name[-1] != "/"
        ]
        blobs = [b for b in listed if b.name == name] or [b for b in listed if b.name.startswith(inside)]
        if not blobs:
            raise refuse("there is no such object or folder")
        # Named after the objects' generations, so that an object written again is fetched again.
        versions = json.dumps([bucket, *((blob.name, blob.generation) for blob in blobs)])
        folder = scratch().resolve() / "buckets" / hashlib.sha256(versions.encode()).hexdigest()[:24]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            for blob in blobs:
                target = (folder / blob.name).resolve()
                if not target.is_relative_to(folder):
                    raise refuse(f"the object '{blob.name}' has no safe name as a file; rename it")
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    blob.download_to_filename(str(folder.with_suffix(".part")))
                    folder.with_suffix(".part").rename(target)
        return folder / name
    except DefaultCredentialsError:
        raise refuse("needs credentials; run `gcloud auth application-default login`") from None
    except exceptions.NotFound:
        raise refuse("there is no such bucket or object") from None
    except (exceptions.Forbidden, exceptions.Unauthorized):
        raise refuse("this account may not read it; grant it roles/storage.objectViewer") from None
