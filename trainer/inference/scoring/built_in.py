"""Implements the built-in scores. Each rates one answer against its reference, from 0 to 1."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import regex

from trainer.datasets.messages import Message, to_json
from trainer.inference.scoring.fields import fields_of, share_right
from trainer.spec.evaluation import JSON_FIELDS

FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
# These scripts have no spaces, so each of their characters counts as a word, with its marks.
UNSPACED = r"[[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]--\d]"
LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}\u200c\u200d]--{UNSPACED}]"
JOINER = r"[_\-'\N{RIGHT SINGLE QUOTATION MARK}]"
SIGN = r"(?<!\w)[-\N{MINUS SIGN}](?=\d)"
WORD = regex.compile(rf"(?V1)(?=\w){UNSPACED}\p{{M}}*|(?:{SIGN})?{LETTER}+")
# Where no word ends: between letters, before a mark, in `can't`, `non-urgent` or `re_open`, and in a number.
WITHIN_A_WORD = regex.compile(
    rf"(?V1)(?=\p{{M}})|(?<={LETTER})(?={JOINER}?{LETTER})|(?<={LETTER}{JOINER})(?={LETTER})"
    r"|(?<=\d)(?=[.,/:]\d)|(?<=\d[.,/:]|(?<!\w)[-.\N{MINUS SIGN}])(?=\d)"
    r"|(?<=(?<!\d)\d{1,3})(?=\p{Zs}\d{3}(?!\d))|(?<=(?<!\d)\d{1,3}\p{Zs})(?=\d{3}(?!\d))"
    r"|(?<=\p{L}\+?)(?=[+#](?!\w))|(?<=\b\p{Lu})(?=-(?!\w))"  # `C++`, `A-`
)
# Where there are no spaces, these stand before a word as `in` does in `incorrect`.
NEGATIONS = "不", "非", "未", "无", "無", "没", "沒", "ไม่"


class ScoreError(ValueError):
    """The error that a score can't rate an answer, as when its reference is of the wrong kind."""


def exact_match(answer: str, reference: str) -> float:
    return float(_composed(answer) == _composed(reference))


def contains(answer: str, reference: str) -> float:
    """Looks for the reference as whole words."""
    if not reference.strip():
        raise ScoreError("is empty")
    answer, reference = _composed(answer), _composed(reference)
    places = regex.finditer(regex.escape(reference), answer, overlapped=True)
    whole = (place for place in places if not any(WITHIN_A_WORD.match(answer, at) for at in place.span()))
    return float(any(not answer.endswith(NEGATIONS, 0, place.start()) for place in whole))


def number(answer: str, reference: str) -> float:
    from trainer.inference.scoring.final_number import same_number

    if (same := same_number(answer, reference)) is None:
        raise ScoreError("holds no number")
    return float(same)


def same_json(answer: str, reference: str) -> float:
    if (wanted := _canonical_json(reference)) is None:
        raise ScoreError("isn't JSON")
    return float(_canonical_json(answer) == wanted)


def json_fields(answer: str, reference: str) -> float:
    if (wanted := fields_in(reference)) is None:
        raise ScoreError("isn't a JSON object")
    return share_right(fields_in(answer), wanted)


def fields_in(text: str) -> dict[str, str] | None:
    try:
        return fields_of(_canonical_json(text))
    except RecursionError:
        return None


def rouge_l(answer: str, reference: str) -> float:
    if not WORD.search(reference):
        return exact_match(answer, reference)
    return float(_rouge().score(reference, answer)["rougeL"].fmeasure)


def same_calls(answer: Sequence[Message], reference: Sequence[Message]) -> float:
    """Compares the calls by name and arguments. Those of one turn run side by side, so in any order."""

    def spelt(calls: Sequence[Message]) -> list[str]:
        return sorted(_canonical_json(text := to_json(call["function"])) or text for call in calls)

    return float(spelt(answer) == spelt(reference))


SCORES: dict[str, Callable[[str, str], float]] = {
    "exact_match": exact_match,
    "contains": contains,
    "number": number,
    "json": same_json,
    JSON_FIELDS: json_fields,
    "rouge_l": rouge_l,
}


def _composed(text: str) -> str:
    """Spells an accented letter in one way, of the two that Unicode has."""
    return unicodedata.normalize("NFC", text.strip())


def _canonical_json(text: str) -> str | None:
    """Spells the value so that the order of keys doesn't count, 1 equals 1.0, and neither equals true."""

    def as_number(written: str) -> float | int:
        return int(value) if (value := float(written)).is_integer() else value

    fenced = FENCED.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text, parse_float=as_number)
        return json.dumps(value, sort_keys=True, allow_nan=False)
    except (ValueError, RecursionError):
        return None


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops every letter beyond a to z.
    return RougeScorer(
        ["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: WORD.findall(_composed(text).lower()))
    )
