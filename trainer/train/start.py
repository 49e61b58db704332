"""Settles a run's rows and settings: chosen at its first start, and read back at every later one."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainer import variables
from trainer.chat.tokenizer import load_tokenizer
from trainer.checkpoints.rows import RowStore
from trainer.checkpoints.store import SavedCheckpoint
from trainer.datasets.image_files import image_files
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.model import weights
from trainer.model.origin import LOADING, Origin, find_origin, require_positions
from trainer.runs import integrity
from trainer.runs.fingerprints import INPUTS, WEIGHTS
from trainer.runs.folder import RunFolder
from trainer.sizing.lengths import width_of
from trainer.sources import remote_inputs
from trainer.sources.locations import ModelSource, local_path
from trainer.spec import Recipe, defaults
from trainer.spec.inputs import require_unchanged
from trainer.spec.stored import recipe_in
from trainer.tokenize import TokenizedDataset
from trainer.train import format_1
from trainer.train.rows import RunRows

# What a run keeps of its first start. run.json has these keys too.
CHOICES = (
    *("run", "recipe", "chosen", "chooses", "steps", "warmup_offset", "loading", "model_revision"),
    *("data_fingerprint", format_1.KEY, "rows_changed_after_step", WEIGHTS, INPUTS),
)
KEPT_BLOCKS = "train", "lora", "images"  # of the recipe. The others hold paths, or may change.
DATA_KEYS = "data.train", "data.eval", "data.chat_template"  # whose content the stored rows hold
START_ANEW = "put it back as it was, or start a new run in another folder"


@dataclass(frozen=True)
class Start:
    """What one start of a run trains with."""

    recipe: Recipe
    """With the settings that were chosen for it."""
    origin: Origin
    tokenizer: Any
    data: TokenizedDataset
    choices: dict[str, Any]
    is_stored: bool
    """Whether the run folder has the rows and the choices already."""


def settle(stated: Recipe, folder: RunFolder, store: RowStore, checkpoint: SavedCheckpoint | None) -> Start:
    """Every rank must call this."""
    stored = store.fetch()
    if stored and not (checkpoint or is_same_run(stated, folder.run, stored.choices)):
        stored = None  # Another run's first start got no further than storing them.
    if stored and not checkpoint and ranks.on_first(partial(_is_outdated, stated, stored.choices)):
        stored = (
            None  # Nothing that was trained is kept, so the run may as well begin with what is there now.
        )
    if stored:
        choices = stored.choices
    elif checkpoint:
        choices = format_1.migrate(RunFolder(checkpoint.folder).description())
    else:
        choices = first_choices(stated, swept=variables.SWEPT in os.environ)
    if checkpoint:  # It has the fingerprints that are taken once the weights are loaded, too.
        choices[WEIGHTS] = RunFolder(checkpoint.folder).description().get(WEIGHTS, {})
    recipe = with_kept_blocks(stated, choices["recipe"]) if "recipe" in choices else stated
    revision = choices.get("model_revision")
    origin = find_origin(recipe.model, recipe.trust_remote_code, revision, loading=choices["loading"])
    ranks.on_first(lambda: _require_same_models(recipe, origin, choices))
    origin = origin.for_task(recipe)
    require_positions(recipe, origin)
    tokenizer = load_tokenizer(recipe, origin.source)
    rows = RunRows(origin.source, origin.config.to_dict(), origin.processors, tokenizer)

    if stored and (data := rows.open(stored.folder, recipe)):
        ranks.on_first(lambda: require_unchanged(recipe, local_path, skip=("data.train", "data.eval")))
        for key, location in ranks.on_first(lambda: _changed_data(choices)):
            ranks.say(
                f"{key}: '{location}' has changed, and this run goes on with the rows that it stored; "
                "to train on the new ones, give them a name of their own, which makes a new run"
            )
        return Start(recipe, origin, tokenizer, data, choices | {"run": folder.run}, is_stored=True)
    # Before the rows are read, so that an edit in between can't pass for what they were made from.
    made_of = ranks.on_first(lambda: _fingerprints(recipe, origin))
    data, same = rows.prepare(recipe, choices)
    ranks.on_first(lambda: require_unchanged(recipe, local_path, image_files))
    if not same and choices["data_fingerprint"]:
        why = "eval.max_rows asks for more rows than the run stored" if stored else "its stored rows are lost"
        message = (
            f"has changed since this run began, and {why}; restore it, or start a new run in another folder"
        )
        raise BadInput(Problem(message, "data"))
    if not same and checkpoint:
        choices["rows_changed_after_step"] = checkpoint.step
    if "recipe" not in choices:
        chosen = choose_settings(recipe, origin, data)
        recipe = recipe.with_train(chosen)
        choices |= {"recipe": recipe.model_dump(mode="json"), "chosen": chosen}
        choices["steps"] = recipe.train.steps(len(data.train))
    choices |= made_of | {
        "run": folder.run,
        "model_revision": origin.source.revision,
        "data_fingerprint": data.fingerprint,
    }
    kept = {key: choices[key] for key in CHOICES if key in choices}
    return Start(recipe, origin, tokenizer, data, kept, is_stored=False)


def _fingerprints(recipe: Recipe, origin: Origin) -> dict[str, Any]:
    """Leaves out the weights of a model on the hub, which is pinned to its commit and not downloaded yet."""
    in_folders = {role: source for role, source in origin.sources.items() if not source.revision}
    try:
        inputs = remote_inputs.record_of(recipe)
    except BadInput:  # Reading the rows reports all such problems at once.
        inputs = {}
    return {WEIGHTS: weights.record_of(in_folders), INPUTS: inputs}


def _require_same_models(recipe: Recipe, origin: Origin, choices: Mapping[str, Any]) -> None:
    """Refuses a parent's model that is damaged, and weights or rewards that the run didn't begin with."""
    rewards = [ModelSource(str(local_path(location))) for location in recipe.reward_models]
    for source in origin.source, *rewards:
        integrity.require_model_intact(Path(source.path), weights.description_beside(source))
    for role, source in origin.sources.items():
        weights.require_same_weights(choices, role, source, START_ANEW)
    if changed := remote_inputs.changed(choices.get(INPUTS, {}), ["rewards"]):
        message = f"has changed since this run began; {START_ANEW}"
        raise BadInput(*(Problem(f"'{location}' {message}", key) for key, location in changed))


def _changed_data(choices: Mapping[str, Any]) -> list[tuple[str, str]]:
    with suppress(Exception):  # The stored rows are all that a restart needs, so no outage may stop it.
        return remote_inputs.changed(choices.get(INPUTS, {}), DATA_KEYS)
    return []


def _is_outdated(recipe: Recipe, choices: Mapping[str, Any]) -> bool:
    """Whether the model or a remote input has changed since the rows were stored."""
    origin = find_origin(recipe.model, recipe.trust_remote_code, choices.get("model_revision"))
    try:
        _require_same_models(recipe, origin, choices)
    except BadInput:
        return True
    return bool(_changed_data(choices))


def first_choices(recipe: Recipe, swept: bool) -> dict[str, Any]:
    """Returns the choices that a new run makes before it has read its rows."""
    chooses = bool(swept or recipe.eval.best or recipe.eval.patience)
    return {"chooses": chooses, "warmup_offset": 1, "loading": LOADING}


def choose_settings(recipe: Recipe, origin: Origin, data: TokenizedDataset) -> dict[str, float]:
    if (recipe.eval.best or recipe.eval.patience) and not data.eval:
        message = "every held-out row is trained on, so none can choose a step; hold out other rows"
        raise BadInput(Problem(message, "eval.best" if recipe.eval.best else "eval.patience"))
    return defaults.choose(recipe, len(data.train), width_of(origin.config.to_dict()))


def with_kept_blocks(stated: Recipe, earlier: Mapping[str, Any]) -> Recipe:
    kept = Recipe.model_validate(earlier)
    return stated.model_copy(update={block: getattr(kept, block) for block in KEPT_BLOCKS})


def is_same_run(stated: Recipe, run: str | None, choices: Mapping[str, Any]) -> bool:
    """Under one id paths may differ, since files count by content."""
    if run and choices.get("run") == run:
        return True
    omitted = {
        key: value for key, value in choices.get("chosen", {}).items() if getattr(stated.train, key) is None
    }
    return stated.with_train(omitted).result_keys() == Recipe.model_validate(choices["recipe"]).result_keys()


def require_same_run(stated: Recipe, folder: RunFolder) -> None:
    earlier = folder.description()
    if earlier:
        recipe_in(earlier, folder)
    if earlier and not is_same_run(stated, folder.run, format_1.migrate(earlier)):
        raise BadInput(
            Problem("holds a run with other settings; choose another folder", file=str(folder.path))
        )
