"""Holds the types of the keys of a run folder's records, and finds a value of another type.

A schema is a type, a tuple of alternatives, a set of values, a list of one schema, or a dict of them by key,
in which `str` stands for every other key. A key may be absent, and one that isn't listed may hold anything.
"""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

_NUMBER = int, float
_FIGURE = int, float, None
_TEXT = str, None
TEXTS = dict.fromkeys(("prompt", "reference", "before", "after"), str)
_TEST = {"by": str, "rows": int, "better": int, "worse": int, "p_value": _NUMBER, "total": _NUMBER}
SCORE = {"before": _FIGURE, "after": _FIGURE}
_FIGURES = {
    **dict.fromkeys(("eval_loss_before", "eval_reward_before", "eval_accuracy_before"), _FIGURE),
    **dict.fromkeys(("eval_loss_after", "eval_reward_after", "eval_accuracy_after"), _FIGURE),
    "scores": {str: SCORE},
    "scored_rows": int,
    "scored_answers": int,
    "score_errors": {str: str},
}
FILES = {str: {"bytes": int, "sha256": str}}
RESULT = {
    **_FIGURES,
    "choosing": _FIGURES,
    "all_rows": _FIGURES,
    "steps": int,
    "tokens": _NUMBER,
    "seconds": _NUMBER,
    "loss": _FIGURE,
    "held_out": {
        **dict.fromkeys(("rows", "trained", "trained_in_loss", "choosing"), int),
        **dict.fromkeys(("flattered", "unchecked", "by_hash"), bool),
        **dict.fromkeys(("fingerprint", "scored_fingerprint"), str),
    },
    "rows": dict.fromkeys(("read", "cut", "dropped"), int),
    "answers": {str: int},
    "stopped_early": bool,
    "unscored_evaluations": int,
    "rows_changed_after_step": int,
    "best": {"by": str, "step": int},
    "cut_off": {str: int},
    "max_new_tokens": int,
    "judged_by": str,
    "unreadable": {str: int},
    "verdict": {
        "outcome": {"better", "worse", "no clear change", "not measured"},
        **dict.fromkeys(("evidence", "cause", "advice", "by"), _TEXT),
    },
    "score_tests": {str: _TEST},
    "held_out_test": _TEST,
    "prompted": {
        **dict.fromkeys(("shots", "fewer_shots"), int),
        "scores": {str: {"prompted": _NUMBER, "after": _NUMBER, "test": _TEST, "short_of_room": int}},
    },
    "benchmarks": {
        str: {"metric": str, "higher_is_better": bool, "limit": int, "figures": {str: SCORE}, "test": _TEST}
    },
    "benchmark_errors": {str: str},
    "curve": {str: _NUMBER},
    "samples": [TEXTS],
}
MEASUREMENT = {  # in benchmarks.json
    **{"figures": {str: _NUMBER}, "metric": str, "higher_is_better": bool, "limit": int},
    **{"values": [_NUMBER], "fingerprint": str},
}
STEP = {"step": int, str: _NUMBER}  # a line of metrics.jsonl
MESSAGE = {"content": _TEXT, "reasoning_content": _TEXT, "tool_calls": [{}], "cut_off": bool, "loops": bool}
PREDICTION = {  # a line of predictions.jsonl, less its scores
    **TEXTS,
    **{"row": int, "trained": bool, "chooses": bool, "before_message": MESSAGE, "after_message": MESSAGE},
}
DESCRIPTION = {
    "run": _TEXT,
    "recipe": {"model": _TEXT, "data": ({}, None)},
    "chosen": {str: _NUMBER},
    "chooses": bool,
    "steps": int,
    "warmup_offset": int,
    "loading": int,
    "reading": int,
    "model_revision": _TEXT,
    "data_fingerprint": _TEXT,
    "format_1": {"data_fingerprint": _TEXT, "copies_together": bool},
    "precision": {"bf16", "fp16", "fp32"},
    "wandb_run_id": _TEXT,
    "weights": {str: str},
    "inputs": {str: {str: str}},
    "model_files": FILES,
    "answer_files": FILES,
    "answer_column": str,
    "billed_seconds": {str: _NUMBER},
    "starts": int,
}
START = {
    "run": str,
    "attempt": int,
    "step": int,
    "machine": str,
    "pid": int,
    "exit_code": (int, None),
    "waited": _FIGURE,
    "usd_per_hour": _FIGURE,
    "nodes": int,
    "node": str,
}
_WORDS = {int: "a whole number", float: "a number", str: "a text", bool: "true or false", None: "null"}


def number(value: Any) -> float | None:
    """Returns a finite number, and None for anything else that a file may hold."""
    return value if type(value) in (int, float) and abs(value) <= math.sqrt(sys.float_info.max) else None


def numbers(values: Mapping[str, Any] | None) -> dict[str, float]:
    return {key: value for key, value in (values or {}).items() if number(value) is not None}


def misfit(value: Any, schema: Any, key: str = "") -> str | None:
    """Says of the first value that doesn't fit which key it has, and what it should be."""
    if isinstance(schema, tuple):
        found = [misfit(value, each, key) for each in schema]
        if None in found:
            return None
        return found[schema.index(float)] if float in schema else found[0]
    if isinstance(schema, dict) and isinstance(value, dict):
        inner = [(name, each, schema.get(name, schema.get(str))) for name, each in value.items()]
    elif isinstance(schema, list) and isinstance(value, list):
        inner = [(str(index), each, schema[0]) for index, each in enumerate(value)]
    elif _fits(value, schema):
        return None
    else:
        return f"{key} is {json.dumps(value)[:40]}, and should be {_in_words(schema)}"
    for name, each, wanted in inner:
        if wanted is not None and (wrong := misfit(each, wanted, f"{key}.{name}" if key else name)):
            return wrong
    return None


def _fits(value: Any, schema: Any) -> bool:
    if isinstance(schema, set):
        return isinstance(value, str) and value in schema
    return value is None if schema is None else type(value) is schema


def _in_words(schema: Any) -> str:
    if isinstance(schema, set):
        return f"one of {', '.join(sorted(schema))}"
    if isinstance(schema, (dict, list)):
        return "an object" if isinstance(schema, dict) else "a list"
    return _WORDS[schema]
