"""Settles a run's rows and settings: chosen at its first start, and read back at every later one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer import format_1, variables
from trainer.chat.tokenizer import load_tokenizer
from trainer.checkpoints.rows import RowStore
from trainer.checkpoints.store import Checkpoint
from trainer.data import Prepared
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.model.origin import LOADING, Origin, find_origin, require_positions
from trainer.recipe import Recipe, defaults
from trainer.recipe.inputs import require_unchanged
from trainer.records.image_files import image_files
from trainer.run_folder import RunFolder
from trainer.run_rows import RunRows
from trainer.sizing.lengths import width_of
from trainer.sources.locations import local_path

# What a run keeps of its first start. run.json has these keys too.
CHOICES = (
    *("run", "recipe", "chosen", "chooses", "steps", "warmup_offset", "loading", "model_revision"),
    *("data_fingerprint", format_1.KEY, "rows_changed_after_step"),
)
KEPT_BLOCKS = "train", "lora", "images"  # of the recipe. The others hold paths, or may change.


@dataclass(frozen=True)
class Start:
    """What one start of a run trains with."""

    recipe: Recipe
    """With the settings that were chosen for it."""
    origin: Origin
    tokenizer: Any
    data: Prepared
    choices: dict[str, Any]
    is_stored: bool
    """Whether the run folder has the rows and the choices already."""


def settle(stated: Recipe, folder: RunFolder, store: RowStore, checkpoint: Checkpoint | None) -> Start:
    """Every rank must call this."""
    stored = store.fetch()
    if stored and not (checkpoint or is_same_run(stated, folder.run, stored.choices)):
        stored = None  # Another run's first start got no further than storing them.
    if stored:
        choices = stored.choices
    elif checkpoint:
        choices = format_1.migrate(RunFolder(checkpoint.folder).description())
    else:
        choices = first_choices(stated, swept=variables.SWEPT in os.environ)
    recipe = with_kept_blocks(stated, choices["recipe"]) if "recipe" in choices else stated
    revision = choices.get("model_revision")
    origin = find_origin(recipe.model, recipe.trust_remote_code, revision, loading=choices["loading"])
    origin = origin.for_task(recipe)
    require_positions(recipe, origin)
    tokenizer = load_tokenizer(recipe, origin.source)
    rows = RunRows(origin.source, origin.config.to_dict(), origin.processors, tokenizer)

    if stored and (data := rows.open(stored.folder, recipe)):
        ranks.on_first(lambda: require_unchanged(recipe, local_path, skip=("data.train", "data.eval")))
        return Start(recipe, origin, tokenizer, data, choices | {"run": folder.run}, is_stored=True)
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
    choices |= {
        "run": folder.run,
        "model_revision": origin.source.revision,
        "data_fingerprint": data.fingerprint,
    }
    kept = {key: choices[key] for key in CHOICES if key in choices}
    return Start(recipe, origin, tokenizer, data, kept, is_stored=False)


def first_choices(recipe: Recipe, swept: bool) -> dict[str, Any]:
    """Returns the choices that a new run makes before it has read its rows."""
    chooses = bool(swept or recipe.eval.best or recipe.eval.patience)
    return {"chooses": chooses, "warmup_offset": 1, "loading": LOADING}


def choose_settings(recipe: Recipe, origin: Origin, data: Prepared) -> dict[str, float]:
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
    if earlier and not is_same_run(stated, folder.run, format_1.migrate(earlier)):
        raise BadInput(
            Problem("holds a run with other settings; choose another folder", file=str(folder.path))
        )
