"""Finds the files of a run folder that don't hold what the trainer writes there."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from trainer.errors import BadInput, Problem
from trainer.runs import schema as run_schema
from trainer.runs.folder import METRICS_JSONL, PREDICTIONS_JSONL, RESTORE, RESULT_JSON, RUN_JSON, parse_json
from trainer.runs.ranking import block
from trainer.spec import Recipe
from tunestack.runs.record import RECENT_BYTES, Record

NO_OBJECT = "is cut off, or holds no JSON object"


def damage(record: Record, whole: bool = False) -> list[Problem]:
    """Returns the first problem of each file. Unless `whole`, only the latest metrics are read.

    A script may write what it likes, so its files are never damaged.
    """
    try:
        if record.is_scripts:
            return []
    except BadInput as error:  # of a newer format, or of no run
        return error.problems
    scores = dict.fromkeys(block(record.result, "scores"), run_schema.SCORE)
    files = {
        RUN_JSON: _in_description(record),
        RESULT_JSON: _in_object(record, RESULT_JSON, run_schema.RESULT),
        METRICS_JSONL: _in_lines(
            record, METRICS_JSONL, run_schema.STEP, "step", None if whole else RECENT_BYTES
        ),
        PREDICTIONS_JSONL: _in_lines(
            record, PREDICTIONS_JSONL, run_schema.PREDICTION | scores, "after", None
        ),
    }
    problems, folder = [], str(record.files).rstrip("/")
    for name, found in files.items():
        if (name != PREDICTIONS_JSONL or scores) and (first := next(found, None)):
            message = f"{first.message}; correct it, or {RESTORE}"
            problems.append(replace(first, message=message, file=f"{folder}/{name}"))
    return problems


def _in_object(record: Record, name: str, schema: Any) -> Iterator[Problem]:
    """A start that is killed as it writes may leave the file cut off, and then the next one mends it."""
    ended_well = record.result is not None or bool(record.starts and record.starts[-1].exit_code == 0)
    if (content := parse_json(record.read(name))) is None:
        if ended_well and record.files and (record.read(name) or record.files.age(name) is not None):
            yield Problem(NO_OBJECT)
    elif wrong := run_schema.misfit(content, schema):
        yield Problem(wrong)


def _in_description(record: Record) -> Iterator[Problem]:
    yield from _in_object(record, RUN_JSON, run_schema.DESCRIPTION)
    try:
        Recipe.model_validate(block(record.description, "recipe"))
    except ValidationError as error:
        for each in error.errors():  # Another release's recipe may have other keys, but not other types.
            if each["type"].endswith(("_type", "_parsing")):
                yield Problem(f"recipe.{'.'.join(map(str, each['loc']))} has the wrong type")


def _in_lines(record: Record, name: str, schema: Any, needed: str, last: int | None) -> Iterator[Problem]:
    """Reads the `last` bytes, or all. An unfinished run's last line may be half written."""
    text = record.read(name, last) if record.description else b""  # or else it may be a script's
    lines, is_tail = text.splitlines(), len(text) == last
    if record.result is None and not text.endswith(b"\n"):
        lines = lines[:-1]
    for number, line in enumerate(lines, 1):
        if not line.strip() or (is_tail and number == 1):
            continue
        if (content := parse_json(line)) is None:
            wrong: str | None = NO_OBJECT
        else:
            wrong = run_schema.misfit(content, schema) if needed in content else f"{needed} is missing"
        if wrong:
            yield Problem(wrong, line=None if is_tail else number)
