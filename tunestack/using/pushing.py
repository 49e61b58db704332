"""Uploads a finished run's model to a repository on the hub, in one commit."""

import json
import re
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
    ModelCard,
    errors,
    get_token,
)
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from trainer.errors import BadInput, Problem
from trainer.model.card import card_of_run, for_repository
from trainer.run_folder import MODEL_CARD, PROMPTS, read_json
from trainer.sources.hub import hub_errors
from tunestack.using.finished import FinishedRun
from tunestack.using.merging import merge_run
from tunestack.using.staging import scratch_in

ADAPTER_CONFIG = "adapter_config.json"
# What an earlier model may have left in the repository, and a loader would take for part of this one.
MODEL_FILES = (
    *("adapter_config.json", "adapter_model.*", "config.json", "generation_config.json"),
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
    api = HfApi()
    with ExitStack() as cleanup:
        with _explained(repository):
            _existing_files(api, repository, public)  # before the work of merging
        folder = run.folder.model
        if merged:
            folder = cleanup.enter_context(scratch_in(run.folder.path)) / "model"
            merge_run(run, folder, base)
        with _explained(repository):
            files = _files(api, run, folder, repository, None if merged else base)
            url = api.create_repo(repository, private=not public, exist_ok=True)
            stale = [
                name
                for name in _existing_files(api, repository, public)
                if name not in files and any(fnmatch(name, pattern) for pattern in MODEL_FILES)
            ]
            kind = "public" if public else "private"
            print(f"Uploading {len(files)} files to {repository}, which is {kind}", file=sys.stderr)
            if stale:
                print(f"Removing an earlier model's {', '.join(stale)}", file=sys.stderr)
            operations: list[CommitOperation] = [CommitOperationAdd(*file) for file in files.items()]
            operations += map(CommitOperationDelete, stale)
            api.create_commit(repository, operations, commit_message=f"Upload {run.name}")
    return str(url)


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


def _files(
    api: HfApi, run: FinishedRun, folder: Path, repository: str, base: str | None
) -> dict[str, Path | bytes]:
    """Returns what to upload, by name. The files that differ from the run's are changed only in memory."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    files: dict[str, Path | bytes] = {
        name: path for name, path in paths.items() if path.is_file() and not re.search(r"(^|/)\.", name)
    }
    files.pop(PROMPTS, None)  # which would let anyone test whether a prompt was trained on
    hub_id = elsewhere = None
    if ADAPTER_CONFIG in files:
        if not (config := read_json(folder / ADAPTER_CONFIG)):
            raise BadInput(Problem("can't be read; fetch the run again", file=str(folder / ADAPTER_CONFIG)))
        if base:
            config |= _base_on_hub(api, base)
            files[ADAPTER_CONFIG] = json.dumps(config, indent=2).encode()
        named = str(config.get("base_model_name_or_path"))
        hub_id, elsewhere = (
            (named, None) if base or (_is_hub_id(named) and not Path(named).is_dir()) else (None, named)
        )
    if elsewhere:
        print(
            f"warning: the adapter's base model is {elsewhere}, which isn't on the hub, so it loads only "
            "where that is; name the base with --base ORG/NAME, or push a whole model with --merged",
            file=sys.stderr,
        )
    if MODEL_CARD in files:
        card = ModelCard((folder / MODEL_CARD).read_text(encoding="utf-8"))
    else:
        chat, vision = "chat_template.jinja" in files, any("processor_config" in name for name in files)
        card = card_of_run(run.folder.model, hub_id, chat, merged=False, vision=vision)
    files[MODEL_CARD] = str(for_repository(card, repository, hub_id, elsewhere)).encode()
    return files


def _base_on_hub(api: HfApi, base: str) -> dict[str, str | None]:
    hub_id, _, revision = base.removeprefix("hf://").partition("@")
    if not _is_hub_id(hub_id):
        raise BadInput(Problem(f"'{base}' isn't a model on the hub; name one, or add --merged", "--base"))
    with hub_errors("--base", base):
        commit = api.model_info(hub_id, revision=revision or None).sha
    return {"base_model_name_or_path": hub_id, "revision": commit}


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
