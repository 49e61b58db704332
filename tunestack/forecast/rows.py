"""How many rows the workspace's data has, and how long they are."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from trainer.errors import BadInput, Problem
from trainer.recipe.data import Columns
from trainer.records.files import DataFile, data_files
from trainer.records.rows import MAX_PROBLEMS, BrokenRow
from trainer.records.shapes import Example, Shapes

if TYPE_CHECKING:
    from trainer.chat import Message

SAMPLE_ROWS = 1000
TURN_TOKENS = 5  # what a chat template puts around a turn
SYSTEM_TOKENS = 20  # and the system turn that many add of their own
CHARACTERS_PER_TOKEN = 8  # more text than this for each token of max_length is sure to be cut


@dataclass(frozen=True)
class Rows:
    count: int
    lengths: tuple[tuple[int, ...], ...]
    """Of the first rows, the tokens in each sequence: one, or the two sides of a pair."""


@cache
def read_rows(
    _digests: tuple[str, ...],
    paths: tuple[Path, ...],
    key: str,
    task: str,
    columns: Columns,
    max_length: int,
    most: int | None,
    tokenizer: Path | None,
) -> Rows:
    """Once for a sweep's runs, which share their data. Raises BadInput for broken rows among the first."""
    files = [file for path in paths for file in data_files(str(path), key)]
    shapes, wanted = Shapes(task, columns), min(SAMPLE_ROWS, most or SAMPLE_ROWS)
    records = _first_records(files, shapes, wanted)
    sample = [example for examples in records for example in examples]
    if not sample:
        raise BadInput(*(Problem("holds no rows", file=file.name) for file in files))
    count = len(sample)
    if len(records) == SAMPLE_ROWS:
        count = sum(_records(file, shapes) for file in files) * len(sample) // len(records)
    return Rows(min(count, most or count), _lengths(sample[:most], task, max_length, tokenizer))


def _first_records(files: Sequence[DataFile], shapes: Shapes, count: int) -> list[list[Example]]:
    records, problems = [], []
    every = ((file, *numbered) for file in files for numbered in file.records(shapes.is_header))
    for file, line, record in islice(every, count):
        try:
            if isinstance(record, BrokenRow):
                raise record
            records.append(shapes.examples(record))
        except BrokenRow as error:
            problems.append(Problem(str(error), file=file.name, line=line or None))
    if problems:
        raise BadInput(*problems[:MAX_PROBLEMS])
    return records


def _records(file: DataFile, shapes: Shapes) -> int:
    if file.path.suffix in (".jsonl", ".ndjson"):  # which needn't be parsed to be counted
        with file.path.open("rb") as lines:
            return sum(not line.isspace() for line in lines)
    return sum(1 for _ in file.records(shapes.is_header))


def _lengths(
    sample: Sequence[Example], task: str, max_length: int, file: Path | None
) -> tuple[tuple[int, ...], ...]:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception:  # the only kind that it raises
        return ()
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def length(example: Example, answer: list[Message]) -> int:
        turns = example.prompt + answer
        calls = [turn["tool_calls"] for turn in turns if "tool_calls" in turn] + example.tools
        text = "\n".join([*(turn["content"] for turn in turns), *(json.dumps(c, default=str) for c in calls)])
        text = text[: max_length * CHARACTERS_PER_TOKEN].encode(errors="replace").decode()
        own_system = any(turn["role"] == "system" for turn in turns)
        around = (
            1 if example.template == "never" else TURN_TOKENS * len(turns) + SYSTEM_TOKENS * (not own_system)
        )
        return min(max_length, len(tokenizer.encode(text, add_special_tokens=False)) + around)

    def answers(example: Example) -> list[list[Message]]:
        if task == "dpo":
            return [example.answer, example.rejected]
        return [example.answer if task == "sft" else []]

    return tuple(tuple(length(example, answer) for answer in answers(example)) for example in sample)
