"""Uploads a finished run's model to a repository on the hub, in one commit."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_token,
)
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun
from trainer.local.staging import scratch_in
from trainer.location import Location
from trainer.runs.folder import ADAPTER_CONFIG, PROMPTS, read_json
from trainer.sources.hub import hub_errors
from tunestack.results.published import Base, published
from tunestack.results.whole_model import merge_run

# What an earlier model may have left in the repository, and a loader would take for part of this one.
MODEL_FILES = (
    *(ADAPTER_CONFIG, "adapter_model.*", "config.json", "generation_config.json"),
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*", "chat_template.*"),
    *("additional_chat_templates/*", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    "*processor_config.json",
)
TOKEN_FIX = "set HF_TOKEN to a token with write access, or run `hf auth login`"


def push_run(run: FinishedRun, repository: str, public: bool, merged: bool, base: str | None) -> str:
    """Returns the repository's address."""
    if not _is_hub_id(repository) or "/" not in repository:
        raise BadInput(f"'{repository}' isn't the name of a repository, which looks like org/name")
    if not get_token():
        raise BadInput(f"pushing needs an account on the hub; {TOKEN_FIX}")
    api, _ = HfApi(), run.card  # A broken card is refused before any work.
    with ExitStack() as cleanup:
        with _explained(repository):
            _existing_files(api, repository, public)  # before the work of merging
        folder = run.folder.model
        if merged:
            folder = cleanup.enter_context(scratch_in(run.folder.path)) / "model"
            merge_run(run, folder, base)
        with _explained(repository):
            on_hub = _base_on_hub(api, run, base) if run.is_adapter and not merged else None
            files = published(run, folder, repository, on_hub)
            url = api.create_repo(repository, private=not public, exist_ok=True)
            stale = [
                name
                for name in _existing_files(api, repository, public)
                if name not in files and any(fnmatch(name, pattern) for pattern in MODEL_FILES)
            ]
            print(
                f"Uploading to {repository}, which is {'public' if public else 'private'}:", file=sys.stderr
            )
            print("\n".join(_listing(folder, files, stale)), file=sys.stderr)
            operations: list[CommitOperation] = [CommitOperationAdd(*file) for file in files.items()]
            operations += map(CommitOperationDelete, stale)
            message = f"Upload {run.description.run or 'the model'}"
            api.create_commit(repository, operations, commit_message=message)
    if run.is_adapter and not (merged or on_hub):
        print(
            "The base model isn't on the hub, so the card's snippet takes the folder of a reader's own copy. "
            "For readers without one, push again with --merged, or with --base ORG/NAME.",
            file=sys.stderr,
        )
    return str(url)


def _listing(folder: Path, files: dict[str, Path | bytes], stale: list[str]) -> Iterator[str]:
    width = max(map(len, files))
    for name, file in files.items():
        yield f"  {name:{width}}  {len(file) if isinstance(file, bytes) else file.stat().st_size:>15,} bytes"
    # The hashes of the prompts stay too: they would let anyone test whether a prompt was trained on.
    sent = {Path(name).parts[0] for name in files} | {PROMPTS}
    if others := sorted(path.name for path in folder.iterdir() if path.name not in sent):
        yield f"Left out, as no part of the model: {', '.join(others)}"
    if stale:
        yield f"Removing an earlier model's {', '.join(stale)}"


def _existing_files(api: HfApi, repository: str, public: bool) -> list[str]:
    """Refuses a repository that isn't as visible as was asked. Its visibility is never changed."""
    try:
        found = api.model_info(repository)
    except errors.RepositoryNotFoundError:
        return []
    if not (found.private or public):
        raise BadInput(f"{repository} exists and is public; add --public to publish there, or name another")
    if found.private and public:
        raise BadInput(f"{repository} exists and is private; omit --public, or make it public on the hub")
    return [file.rfilename for file in found.siblings or ()]


def _base_on_hub(api: HfApi, run: FinishedRun, stated: str | None) -> Base | None:
    """Returns the base that --base names, or else the adapter's own if that is on the hub."""
    if not stated:
        config = read_json(run.folder.model / ADAPTER_CONFIG) or {}
        named, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
        if not (_is_hub_id(named) and (revision or (not Path(named).is_dir() and api.repo_exists(named)))):
            return None
        if not revision or revision != run.description.weights.get("base_commit"):
            # Someone may have edited the base's name, which no checksum covers.
            run.require_base(f"hf://{named}@{revision}" if revision else f"hf://{named}")
        return Base(named, revision)
    hub_id, revision = Location.parse(stated).hub_model or ("", None)
    if not _is_hub_id(hub_id):
        raise BadInput(Problem(f"'{stated}' isn't a model on the hub; name one, or add --merged", "--base"))
    with hub_errors("--base", stated):
        commit = api.model_info(hub_id, revision=revision).sha
    run.require_base(f"hf://{hub_id}@{commit}")
    return Base(hub_id, commit)


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise BadInput("pushing needs the hub; unset HF_HUB_OFFLINE") from None
    except (errors.HfHubHTTPError, httpx.TransportError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise BadInput(
                f"the hub won't let you write to {repository}; check its name, and {TOKEN_FIX}"
            ) from None
        raise SystemExit(f"error: the push to {repository} failed; try it again: {error}") from None
