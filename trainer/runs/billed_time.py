"""Splits the time for which a run has held its nodes into starting, training, evaluating and saving.

The launcher records how long each start took, and the trainer's first rank what it did in that time.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainer.runs.folder import LOGS, RunFolder, StartRecord, read_json
from trainer.runs.schema import numbers

PHASES = STARTING, TRAINING, EVALUATING, SAVING = "starting", "training", "evaluating", "saving"
BILLED_SECONDS, STARTS = "billed_seconds", "starts"  # the keys of run.json
PHASES_PREFIX = f"{LOGS}/phases-"


def phases_name(start: int) -> str:
    return f"{PHASES_PREFIX}{start:05}.json"


def seconds_by_phase(content: Any) -> dict[str, float] | None:
    """Reads the four figures, or returns None if any is missing or damaged."""
    found = numbers(content if isinstance(content, dict) else None)
    is_whole = all(found.get(phase, -1) >= 0 for phase in PHASES)
    return {phase: found[phase] for phase in PHASES} if is_whole else None


def split(starts: Mapping[int, Any], phases: Mapping[int, Any]) -> dict[str, Any]:
    """Returns the keys of run.json, given the content of the starts' two records by their numbers.

    What the trainer didn't account for went into starting it. There are no keys if it recorded nothing.
    """
    timed = {number: found for number, content in phases.items() if (found := seconds_by_phase(content))}
    if not timed:
        return {}
    held = {}
    for number, content in starts.items():
        if (start := StartRecord.parse(content)) and start.waited is not None:
            held[number] = start.held_seconds
    totals = {phase: sum(each[phase] for each in timed.values()) for phase in PHASES}
    for number, seconds in held.items():
        totals[STARTING] += max(0, seconds - sum(timed.get(number, {}).values()))
    rounded = {phase: round(seconds, 2) for phase, seconds in totals.items()}
    return {BILLED_SECONDS: rounded, STARTS: len(held.keys() | timed.keys())}


def split_in(folder: RunFolder, without: int | None = None) -> dict[str, Any]:
    """Returns those keys as the folder's records stand. A trainer without a launcher is start 0."""
    starts = {number: read_json(path) for number, path in folder.starts().items() if number != without}
    numbered = (number for number in (0, *starts) if number != without)
    return split(starts, {number: read_json(folder.path / phases_name(number)) for number in numbered})
