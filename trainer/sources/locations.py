"""Resolves a location, as the user wrote it, to files on this machine or a pinned model on the hub."""

from dataclasses import dataclass
from pathlib import Path

from trainer import variables
from trainer.errors import BadInput, Problem
from trainer.location import Location
from trainer.runs.folder import ADAPTER_CONFIG
from trainer.sources import archives
from trainer.sources.hub import hub_errors


@dataclass(frozen=True)
class ModelSource:
    """Where a model is loaded from: a local folder, or a hub repository at one commit."""

    path: str
    """A folder or a hub id, for `from_pretrained`."""
    revision: str | None = None
    """The hub's commit; None for a folder."""
    name: str = ""
    """As the user wrote it."""


def local_path(location: str, key: str = "train") -> Path:
    """Returns a location's file or folder, downloaded if need be. `key` picks a default split on the hub."""
    parsed, path = Location.parse(location), variables.mounted(location)
    if path is None:
        if parsed.is_remote:
            return parsed.download(key)
        path = Path(location).expanduser()
    if not path.exists():
        raise BadInput(Problem("there is no such file or folder", file=location))
    return archives.unpacked(path) if path.name.endswith(archives.SUFFIX) else path


def resolve_model(model: str, revision: str | None = None) -> ModelSource:
    """Finds a model without loading it. `revision`, a resumed run's commit, wins over `id@revision`."""
    on_hub = Location.parse(model).hub_model
    if not on_hub or variables.mounted(model) or Path(model).is_dir():
        folder = local_path(model)
        if not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
            raise BadInput(Problem(f"'{model}' has no config.json; name a saved model's folder", "model"))
        return ModelSource(str(folder), None, model)

    from huggingface_hub import errors, hf_hub_download

    hub_id, revision = on_hub[0], revision or on_hub[1]
    with hub_errors("model", model):
        try:
            config = hf_hub_download(hub_id, "config.json", revision=revision)
        except errors.RemoteEntryNotFoundError:
            config = hf_hub_download(hub_id, ADAPTER_CONFIG, revision=revision)
    return ModelSource(hub_id, Path(config).parent.name, model)  # the cache's snapshots/COMMIT/
