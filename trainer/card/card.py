"""Writes a model card: the held-out results, a snippet and a command that run the model, and its settings."""

import json
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from pydantic import ValidationError

from trainer.card import vllm
from trainer.card.saved import Adapter, Prompting, SavedModel
from trainer.card.snippet import snippet
from trainer.location import Location
from trainer.runs.benchmarks import benchmark_changes
from trainer.runs.folder import (
    ADAPTER_CONFIG,
    MODEL,
    RESULT_JSON,
    ROWS,
    RUN_JSON,
    TRAINED_BY_US,
    Description,
    read_json,
)
from trainer.runs.prompted import PromptedResult
from trainer.runs.ranking import FLATTERED, LOSS, REWARD, caveats, is_flattered, value_of
from trainer.runs.verdict import Verdict
from trainer.spec import Recipe, Settings

SETTINGS = "## Settings, apart from the defaults"
LEAST_ROOM = 512  # tokens for the snippet's answer, unless the run sets a limit
WITHHELD = "(not published)"
A_PLACE = re.compile(r"(\.{0,2}|~)/|(?!hf:)\w+://")


def card_for(saved: SavedModel, steps: int | None, result: Mapping[str, Any] | None = None) -> ModelCard:
    """`result` is that of result.json."""
    recipe, result = saved.recipe, result or {}
    kind = "image-text-to-text" if saved.vision else "text-generation"
    data = ModelCardData(
        base_model=saved.hub_id,
        library_name="peft" if saved.adapter else "transformers",
        pipeline_tag="text-classification" if recipe.task_spec.is_reward_model else kind,
        tags=["tunestack", recipe.task, recipe.method],
    )
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# A fine-tuned {'adapter' if saved.adapter else 'model'}",
        f"{TRAINED_BY_US} for {steps} steps." if steps else f"{TRAINED_BY_US}.",
        *_results_section(result),
        "## Use",
        snippet_block(saved, result),
    ]
    if not recipe.task_spec.is_reward_model:
        asked = f"With vLLM, in which requests name the model `{vllm.NAME}`:"
        parts += ["## Serve", asked, f"```sh\n{vllm.commands(saved)}\n```"]
    parts += [SETTINGS, settings_block(recipe, saved.hub_id)]
    return ModelCard("\n\n".join(parts) + "\n")


def with_results(card: ModelCard, result: Mapping[str, Any]) -> ModelCard:
    """Returns the card with these results in place of its own, and all else as it was."""
    section = "\n\n".join(_results_section(result)) + "\n\n"
    text, found = re.subn(
        r"(?ms)^## Held-out results\n.*?(?=^## |\Z)", lambda _: section, card.content, count=1
    )
    return ModelCard(text if found else f"{text.rstrip()}\n\n{section}")


def _results_section(result: Mapping[str, Any]) -> list[str]:
    rows = []
    for name in dict.fromkeys([*result.get("scores", ()), "accuracy", REWARD, LOSS]):
        values = [
            result.get(f"eval_{name}_{when}", value_of(result, name, when)) for when in ("before", "after")
        ]
        if values != [None, None]:
            rows.append(f"| `{name}` | {' | '.join('-' if v is None else f'{v:.4f}' for v in values)} |")
    table = "\n".join(["| | Before | After |", "|---|---|---|", *rows])
    note = [f"The scores are means over {result['scored_rows']:,} rows."] if "scored_rows" in result else []
    note += [f"**Flattered:** {FLATTERED}."] if is_flattered(result) else []
    note += [f"{line[0].upper()}{line[1:]}." for line in caveats(result)]
    if not (rows or "held_out" in result or "verdict" in result):
        return []
    own = [*_verdict(result), *([table] if rows else []), *note]
    return ["## Held-out results", *own, *_prompted(result), *_benchmarks(result)]


def _benchmarks(result: Mapping[str, Any]) -> list[str]:
    rows = [
        f"| `{each.benchmark}` | `{each.metric}` | {each.before:.4f} | {each.after:.4f} | {each.test.rows:,} "
        f"| {each.finding} ({each.test.p_text}) |"
        for each in benchmark_changes(result)
    ]
    head = "| | Metric | Before | After | Rows | Paired test |", "|---|---|---|---|---|---|"
    note = "By lm-eval, on each task's first rows, without the chat template."
    return ["### Benchmarks", "\n".join([*head, *rows]), note] if rows else []


def _prompted(result: Mapping[str, Any]) -> list[str]:
    if not (prompted := PromptedResult.of(result)):
        return []
    rows = [
        f"| `{each.name}` | {each.prompted:.4f} | {each.tuned:.4f} | {each.finding} ({each.test.p_text}) |"
        for each in prompted.scores
    ]
    table = "\n".join([f"| | Before, {prompted.title} | After | Paired test |", "|---|---|---|---|", *rows])
    return ["### Against prompting", table, *([f"{prompted.caveat}."] if prompted.caveat else [])]


def _verdict(result: Mapping[str, Any]) -> list[str]:
    """What to try is for the run's owner, and not for the card's readers."""
    if not (verdict := Verdict.of(result)):
        return []
    cause = f" Likely cause: {verdict.cause}." if verdict.cause else ""
    text = f"{verdict.evidence}.{cause}"
    if scores := "|".join(map(re.escape, result.get("scores", ()))):  # A name like `_mine_` isn't emphasis.
        text = re.sub(rf"(?<!\w)({scores})(?= (rose|fell|stayed) |:)", r"`\1`", text)
    return [f"**Verdict: {verdict.headline}:** {text}"]


def snippet_block(saved: SavedModel, result: Mapping[str, Any]) -> str:
    room = saved.recipe.eval.max_new_tokens or max(result.get("max_new_tokens", 0), LEAST_ROOM)
    return f"```python\n{snippet(saved, room)}\n```"


def settings_block(recipe: Settings, hub_id: str | None) -> str:
    """Names no file, folder or bucket, since a card gets published."""
    places = {place for _, place in recipe.locations()} if isinstance(recipe, Recipe) else set()
    private = {
        place for place in places if not Location.parse(place).is_public and place.partition("@")[0] != hub_id
    }
    if recipe.eval.judge:
        private.add(recipe.eval.judge.url)

    def public(value: Any, free_form: bool) -> Any:
        if isinstance(value, dict):
            return {key: public(each, free_form or key == "trl") for key, each in value.items()}
        if isinstance(value, list):
            return [public(each, free_form) for each in value]
        if not isinstance(value, str):
            return value
        if value in private or (free_form and A_PLACE.match(value)):
            return WITHHELD
        file, _, function = value.rpartition(":")
        return f"{WITHHELD}:{function}" if file in private else value

    settings = public(recipe.model_dump(mode="json", exclude_defaults=True), False)
    return textwrap.indent(json.dumps(settings, indent=2, ensure_ascii=False), "    ", lambda _: True)


def settings_of(description: Description) -> Settings:
    """Returns the settings in a run.json. A script's run may name no model and no data."""
    stated = description.recipe
    try:
        return Recipe.model_validate(stated)
    except ValidationError:
        known = "task", "method", "trust_remote_code"
        return Settings.model_validate({key: stated[key] for key in known if key in stated})


def saved_in(model: Path, hub_id: str | None, chat: bool, merged: bool, vision: bool = False) -> SavedModel:
    """Describes the folder `model` by what its run records, or its merged form. It may belong to no run."""
    described = Description(_of_run(model, RUN_JSON))
    recipe, config = settings_of(described), None if merged else read_json(model / ADAPTER_CONFIG)
    prompting = Prompting.of(recipe, model.with_name(ROWS) if described else model / ROWS)
    adapter = Adapter(config) if config else None
    return SavedModel(recipe, described.precision, hub_id, adapter, prompting, chat, vision)


def card_of_run(model: Path, saved: SavedModel) -> ModelCard:
    """Returns the card of `saved`, with the results of the run that the folder `model` belongs to."""
    result = _of_run(model, RESULT_JSON)
    return card_for(saved, result.get("best", {}).get("step") or result.get("steps"), result)


def _of_run(model: Path, name: str) -> dict[str, Any]:
    return (read_json(model.with_name(name)) if model.name == MODEL else None) or {}
