"""Fingerprints the weights that a run starts from, and refuses others in their place."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from trainer.errors import BadInput, Problem
from trainer.model.shards import file_of
from trainer.runs import fingerprints
from trainer.runs.folder import MODEL, RUN_JSON, Description, RunFolder, read_json
from trainer.sources import remote_inputs
from trainer.sources.hub_cache import fetch_weights
from trainer.sources.locations import ModelSource

PUT_BACK = "put those back, or name a copy of them where the command takes one"
START_ANEW = "put it back as it was, or start a new run in another folder"


def _at_hand(source: ModelSource, name: str) -> Path | None:
    if not source.revision:
        return file_of(source, name)
    cached = try_to_load_from_cache(source.path, name, revision=source.revision)
    return Path(cached) if isinstance(cached, str) else None


def record_of(sources: Mapping[str, ModelSource]) -> dict[str, str]:
    """Returns the `weights` of run.json for these roles, `model` and `base`, once they have been loaded."""
    found = {
        source: fingerprints.of_weights(fingerprints.weight_files(partial(_at_hand, source)))
        for source in set(sources.values())
    }
    record = {role: found[source] for role, source in sources.items()}
    return record | {f"{role}_commit": each.revision for role, each in sources.items() if each.revision}


def require_same_weights(
    description: Description, role: str, source: ModelSource, fix: str = PUT_BACK
) -> None:
    """Refuses a source whose weights aren't those that the run had as its `model` or its `base`."""
    recorded = description.weights
    if role not in recorded or (source.revision and source.revision == recorded.get(f"{role}_commit")):
        return
    fetch_weights(source)
    if fingerprints.of_weights(fingerprints.weight_files(partial(file_of, source))) != recorded[role]:
        run = description.run or "the run"
        message = f"the weights of '{source.name or source.path}' aren't those that {run} began with; {fix}"
        raise BadInput(Problem(message, "model"))


def require_as_begun(earlier: Description, sources: Mapping[str, ModelSource], keys: Collection[str]) -> None:
    """Refuses to continue a run with other weights, or with other remote inputs under these keys."""
    for role, source in sources.items():
        require_same_weights(earlier, role, source, START_ANEW)
    if changed := remote_inputs.changed(earlier.get("inputs") or {}, keys):
        message = f"has changed since this run began; {START_ANEW}"
        raise BadInput(*(Problem(f"'{location}' {message}", key) for key, location in changed))


def description_beside(model: ModelSource) -> Description:
    """Returns the run.json of the run whose `model/` this is, which is empty for any other model."""
    folder = Path(model.path).absolute()
    if model.revision or folder.name != MODEL:
        return Description()
    is_ours = "recipe" in (read_json(folder.with_name(RUN_JSON)) or {})
    return RunFolder(folder.parent).description() if is_ours else Description()
