"""Resolves a run's rows and settings: chosen at its first start, and read back at every later one."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer import variables
from trainer.chat.tokenizer import load_tokenizer
from trainer.checkpoints.marked import RowStore
from trainer.datasets.image_files import image_files
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.model import weights
from trainer.model.origin import LOADING, StartingModel, find_origin, require_positions
from trainer.runs import integrity
from trainer.runs.folder import Description, RunFolder
from trainer.sizing.lengths import width_of
from trainer.sources import prefetch, remote_inputs
from trainer.sources.locations import ModelSource, local_path
from trainer.spec import Recipe, defaults
from trainer.spec.inputs import require_unchanged
from trainer.spec.stored import recipe_in
from trainer.tokenize import TokenizedDataset
from trainer.train.choices import RunChoices
from trainer.train.resume import ResumePoint
from trainer.train.rows import RunRows

KEPT_BLOCKS = "train", "lora", "images"  # of the recipe. The others hold paths, or may change.
DATA_KEYS = "data.train", "data.eval", "data.chat_template"  # whose content the stored rows hold


@dataclass(frozen=True)
class RunInputs:
    """What one start of a run trains with: its settings, its starting model and its tokenized rows."""

    recipe: Recipe
    """With the settings that were chosen for it."""
    origin: StartingModel
    tokenizer: Any
    data: TokenizedDataset
    choices: RunChoices
    is_stored: bool
    """Whether the run folder has the rows and the choices already."""


def resolve_inputs(stated: Recipe, folder: RunFolder, store: RowStore, resume: ResumePoint) -> RunInputs:
    """Every rank must call this."""
    stored, choices = _choices_so_far(stated, folder, store, resume)
    recipe = stated
    if choices.recipe:
        recipe = stated.model_copy(update={block: getattr(choices.recipe, block) for block in KEPT_BLOCKS})
    origin = find_origin(
        recipe.model, recipe.trust_remote_code, choices.model_revision, loading=choices.loading
    )
    ranks.on_first(lambda: _require_same_models(recipe, origin, choices))
    choices.run = folder.run
    origin = origin.for_task(recipe)
    require_positions(recipe, origin)
    tokenizer = load_tokenizer(recipe, origin.source)
    rows = RunRows(origin.source, origin.config.to_dict(), origin.processors, tokenizer)

    if stored and (data := rows.open(stored, recipe)):
        ranks.on_first(lambda: require_unchanged(recipe, local_path, skip=("data.train", "data.eval")))
        for key, location in ranks.on_first(lambda: _changed_data(choices)):
            ranks.say(
                f"{key}: '{location}' has changed, and this run goes on with the rows that it stored; "
                "to train on the new ones, give them a name of their own, which makes a new run"
            )
        return RunInputs(recipe, origin, tokenizer, data, choices, is_stored=True)
    if os.environ.get("LOCAL_RANK", "0") == "0":  # once on each node
        prefetch.start(origin.base)
    # Before the rows are read, so that an edit in between can't pass for what they were made from.
    choices.weights, choices.inputs = ranks.on_first(lambda: _fingerprints(recipe, origin))
    data, same = rows.prepare(recipe, choices)
    ranks.on_first(lambda: require_unchanged(recipe, local_path, image_files))
    if not same and choices.data_fingerprint:
        keys = "eval.max_rows or eval.shots" if recipe.eval.shots else "eval.max_rows"
        why = f"{keys} asks for more rows than the run stored" if stored else "its stored rows are lost"
        message = (
            f"has changed since this run began, and {why}; restore it, or start a new run in another folder"
        )
        raise BadInput(Problem(message, "data"))
    if not same and resume.step:
        choices.rows_changed_after_step = resume.step
    if not choices.recipe:
        choices.chosen = choose_settings(recipe, origin, data)
        choices.recipe = recipe = recipe.with_train(choices.chosen)
        choices.steps = recipe.train.steps(len(data.train))
    choices.model_revision, choices.data_fingerprint = origin.source.revision, data.fingerprint
    return RunInputs(recipe, origin, tokenizer, data, choices, is_stored=False)


def _choices_so_far(
    stated: Recipe, folder: RunFolder, store: RowStore, resume: ResumePoint
) -> tuple[Path | None, RunChoices]:
    """Returns the folder of the stored rows, if the run goes on with them, and what it has chosen."""
    stored, kept = store.fetch()
    choices = RunChoices.from_json(kept or resume.description)
    if resume.step:  # A checkpoint has the fingerprints that are taken once the weights are loaded, too.
        return stored, replace(choices, weights=resume.description.weights)
    # Another run's first start may have got no further than storing its rows. And as nothing that was
    # trained is kept, a run whose inputs have changed may as well begin with what is there now.
    if stored and choices.are_of(stated, folder.run) and ranks.on_first(lambda: _is_current(stated, choices)):
        return stored, choices
    chooses = bool(variables.SWEPT in os.environ or stated.eval.best or stated.eval.patience)
    return None, RunChoices(chooses=chooses, warmup_offset=1, loading=LOADING)


def _fingerprints(recipe: Recipe, origin: StartingModel) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Leaves out the weights of a model on the hub, which is pinned to its commit and not downloaded yet."""
    in_folders = {role: source for role, source in origin.sources.items() if not source.revision}
    try:
        inputs = remote_inputs.record_of(recipe)
    except BadInput:  # Reading the rows reports all such problems at once.
        inputs = {}
    return weights.record_of(in_folders), inputs


def _require_same_models(recipe: Recipe, origin: StartingModel, choices: RunChoices) -> None:
    """Refuses a parent's model that is damaged, and weights or rewards that the run didn't begin with."""
    rewards = [ModelSource(str(local_path(location))) for location in recipe.reward_models]
    for source in origin.source, *rewards:
        integrity.require_model_intact(Path(source.path), weights.description_beside(source))
    weights.require_as_begun(Description(choices.to_json()), origin.sources, ["rewards"])


def _changed_data(choices: RunChoices) -> list[tuple[str, str]]:
    with suppress(Exception):  # The stored rows are all that a restart needs, so no outage may stop it.
        return remote_inputs.changed(choices.inputs or {}, DATA_KEYS)
    return []


def _is_current(recipe: Recipe, choices: RunChoices) -> bool:
    """Whether the model and the remote inputs are as they were when the rows were stored."""
    origin = find_origin(recipe.model, recipe.trust_remote_code, choices.model_revision)
    try:
        _require_same_models(recipe, origin, choices)
    except BadInput:
        return False
    return not _changed_data(choices)


def choose_settings(recipe: Recipe, origin: StartingModel, data: TokenizedDataset) -> dict[str, float]:
    if (recipe.eval.best or recipe.eval.patience) and not data.eval:
        message = "every held-out row is trained on, so none can choose a step; hold out other rows"
        raise BadInput(Problem(message, "eval.best" if recipe.eval.best else "eval.patience"))
    return defaults.choose(recipe, len(data.train), width_of(origin.config.to_dict()))


def require_same_run(stated: Recipe, folder: RunFolder) -> None:
    if earlier := folder.description():
        recipe_in(earlier, folder)
        if not RunChoices.from_json(earlier).are_of(stated, folder.run):
            message = "holds a run with other settings; choose another folder"
            raise BadInput(Problem(message, file=str(folder.path)))
