"""Writes the section of a model card that gives the held-out results."""

import re
from collections.abc import Mapping
from typing import Any

from huggingface_hub import ModelCard

from trainer.runs.ranking import FLATTERED, LOSS, REWARD, caveats, is_flattered, value_of
from trainer.runs.verdict import Verdict


def with_results(card: ModelCard, result: Mapping[str, Any]) -> ModelCard:
    """Returns the card with these results in place of its own, and all else as it was."""
    section = "\n\n".join(results_section(result)) + "\n\n"
    text, found = re.subn(
        r"(?ms)^## Held-out results\n.*?(?=^## |\Z)", lambda _: section, card.content, count=1
    )
    return ModelCard(text if found else f"{text.rstrip()}\n\n{section}")


def results_section(result: Mapping[str, Any]) -> list[str]:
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
    return ["## Held-out results", *_verdict(result), *([table] if rows else []), *note]


def _verdict(result: Mapping[str, Any]) -> list[str]:
    """What to try is for the run's owner, and not for the card's readers."""
    if not (verdict := Verdict.of(result)):
        return []
    cause = f" Likely cause: {verdict.cause}." if verdict.cause else ""
    text = f"{verdict.evidence}.{cause}"
    if scores := "|".join(map(re.escape, result.get("scores", ()))):  # A name like `_mine_` isn't emphasis.
        text = re.sub(rf"(?<!\w)({scores})(?= (rose|fell|stayed) |:)", r"`\1`", text)
    return [f"**Verdict: {verdict.headline}:** {text}"]
