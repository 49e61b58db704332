"""Groups runs by the rows that gave their held-out figures, since only those of one group compare."""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any

from trainer.runs.ranking import LOSS, REWARD
from trainer.runs.record import RunRecord

OTHER_ROWS = "Measured on other rows, so their figures don't compare with those above"
Rows = dict[str, str]  # a hash for `loss`, which covers the reward too, and one for `scores`


def rows_of(record: RunRecord, figures: Collection[str]) -> Rows:
    """Identifies the rows behind a run's figures. Where they may differ, so do the hashes."""
    held_out = record.result.held_out if record.result else {}
    # While a run trains, its figures may be those of the choosing half.
    part = "latest" if record.result is None else held_out.get("choosing") or 0
    data = record.description.data_fingerprint or record.description.recipe.get("data")
    rows: dict[str, Any] = {}
    if any(name in (LOSS, REWARD) for name in figures):
        rows["loss"] = held_out.get("fingerprint") or data
    if any(name not in (LOSS, REWARD) for name in figures):
        asked = held_out.get("scored_fingerprint") or [(r.prompt, r.reference) for r in record.predictions()]
        rows["scores"] = asked or data
    return {key: _digest([value, part]) for key, value in rows.items()}


def groups(runs: Sequence[Rows]) -> list[list[int]]:
    """Returns the runs' positions, in order. A run without figures stays with the run before it."""
    found: list[tuple[Rows, list[int]]] = []
    current = 0
    for position, rows in enumerate(runs):
        if rows or not found:
            alike = (n for n, (known, _) in enumerate(found) if known | rows == rows | known)
            current = next(alike, len(found))
        if current == len(found):
            found.append(({}, []))
        found[current][0].update(rows)
        found[current][1].append(position)
    return [positions for _, positions in found]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
