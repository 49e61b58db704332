"""From a location, as the user wrote it, to files on this machine or a pinned model on the hub."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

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
            from trainer import bucket_inputs

            return bucket_inputs.download(location)
        if location.startswith("hf://"):
            from trainer import hub_datasets

            return hub_datasets.download(location, key)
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
