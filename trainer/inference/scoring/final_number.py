"""Finds the number that a text gives as its result, and has math-verify read and compare it.

On its own, math-verify takes `31\\,400` for 431 and `2 1/2` for 1, and finds nothing in `-$35`. So it gets
the number alone, in plain LaTeX.
"""

import re
import unicodedata
from functools import lru_cache
from typing import Any

import regex
from math_verify import LatexExtractionConfig, parse, verify

SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
SUFFIXES = {"k": 3, "M": 6, "bn": 9}
EAST_ASIAN_SCALES = {"百": 2, "千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8, "백": 2, "천": 3, "만": 4, "억": 8}
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
# What could take hours to evaluate is compared as it is written: a long text, a huge power or factorial.
TOO_LARGE = re.compile(r".{200}|\^\{[^}]*(?:\d{4}|\^)|(?:\d{4}|[!)}])!", re.DOTALL)

BOXED = regex.compile(r"\\(?:boxed|fbox)\s*(\{(?:[^{}]++|(?1))*+\})")
# Each spelling, and what it becomes.
PLAIN: tuple[tuple[str, Any], ...] = (
    (r"(?![0-9])\d", lambda digit: str(unicodedata.decimal(digit[0]))),
    (r"[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0])),
    (r"\N{ARABIC DECIMAL SEPARATOR}", "."),
    (r"\N{ARABIC THOUSANDS SEPARATOR}", ","),
    (r"[\N{FRACTION SLASH}\N{DIVISION SLASH}]", "/"),
    (r"[\N{MINUS SIGN}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}]|(?<!\w)\N{EN DASH}(?=\d)", "-"),
    (r"(?i)(?<!\d )\b(?:minus|negative) (?=\p{Sc}?\d)", "-"),
    (r"(?<=\d)( ?)\*\*\1(?=\d)", "^"),  # With a space on one side, it is bold type.
    # A sign that stands apart from its number. At the start of a line, that is a bullet.
    (r"(?<=[=${(] ?)- |-\\?\p{Sc} |(?<!\w)-\*\*(?=\d)", "-"),
    (r"(?<!\w)-\(([\d./]+)\)", r"-\1"),
    (r"(?<=[(\[]-?\d+),(?=-?\d{1,2}[)\]])", ", "),  # a pair, and no decimal comma
    (r"(?<=\d)[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(SUPERSCRIPTS)}}}"),
    (
        r"[¼-¾⅐-⅞]",
        lambda each: " " + unicodedata.normalize("NFKC", each[0]).replace("\N{FRACTION SLASH}", "/"),
    ),
    (r"(?<=\d)(?:\{,\}|,\\!)(?=\d)", ","),
    (r"\\[,;: ]", " "),
    (r"\\?[\p{Sc}%]", ""),
    (
        r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3})+(?=,\d+(?!\d|,\d))",
        lambda whole: whole[0].replace(".", "") + "\0",
    ),
    (r"\0,", "."),
    (
        r"(?<!\d|\d[.,/])[1-9](?:\d?(?:,\d\d)+,\d{3}|\d{0,2}([,'_\p{Zs}])\d{3}(?:\1\d{3})*)(?!\d)",
        lambda grouped: re.sub(r"\D", "", grouped[0]),
    ),
    (r"(?<=(?<![\d.,])\d+),(?=\d+(?!\d|[.,]\d))", "."),
    (r"(?<=\d)[eE]\+?(-?\d+)\b", r"\\times 10^{\1}"),
    (
        rf"(?i)(?<=\d)(?: ?({'|'.join(SCALES)}))+\b",
        lambda words: _times_ten_to(sum(SCALES[word.lower()] for word in words.captures(1))),
    ),
    (rf"(?<=\d)({'|'.join(SUFFIXES)})\b", lambda suffix: _times_ten_to(SUFFIXES[suffix[0]])),
    (
        rf"(?<=\d)([{''.join(EAST_ASIAN_SCALES)}]+)(?![米克瓦])(?=(\d?))",  # which are metric units
        lambda signs: _times_ten_to(sum(map(EAST_ASIAN_SCALES.__getitem__, signs[1]))) + "+" * len(signs[2]),
    ),
    (r"(?<![\d./])(\d+) (\d+)/(\d+)(?![\d/])", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d) ?(?:[x\N{MULTIPLICATION SIGN}*]|\\cdot) ?(?=10\^)", r"\\times "),
    (r"\^\(?(-?\d+)\)?", r"^{\1}"),
    (r"(?<=[\p{L}}] ?)[\^_](?:\{-?\d+\}|\d+)(?<!(?:\d\}|\\pi) ?\^\{-?\d+\})", ""),  # of a unit or a name
    (r"\N{GREEK SMALL LETTER PI}", r"\\pi"),
    (r"(?:\N{SQUARE ROOT}|\\?\bsqrt) ?(?|\(([^()]+)\)|(\d+(?:\.\d+)?))", r"\\sqrt{\1}"),
    (r"(\\[dt]?frac) ?(\d) (\d)", r"\1{\2}{\3}"),
)
# A time, a date, a range or a list is no number, and its last part must not pass for one.
COMPOUND = r"\d+(?:\.\d+)?(?:[-:,\N{EN DASH}]\d+(?:\.\d+)?)+|\d+(?:[./]\d+){2,}(?<!\d\.\d+/\d+|/\d+\.\d+)"
FACTOR = r"\\[dt]?frac(?:(?&group){2}|\d\d)|\\sqrt(?:\[\d+\])?(?&group)|\\pi\b"
TERM = rf"(?:(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?: ?(?:{FACTOR}))*|(?:{FACTOR})+)(?:\^(?&group))?"
VALUE = rf"(?:(?<!\w)-)?{TERM}(?:(?: ?/ ?-?| ?\\times (?=10\^)){TERM})*"
# Nor is a sum or a product that is yet to be worked out, a pair, or a number with both signs.
OPERATOR = r" - | ?(?:[+*\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}±]|\\(?:times|cdot|div|pm)) ?"
UNRESOLVED = (
    rf"(?&value)(?:(?:{OPERATOR})(?&value))+|[(\[](?&value)(?:, (?&value))+[)\]]|(?:±|\\pm) ?(?&value)"
)
NUMBER = regex.compile(
    r"(?(DEFINE)(?<group>\{(?:[^{}]++|(?&group))*+\})" + rf"(?<value>(?>{VALUE})))"
    rf"(?<compound>{COMPOUND})|(?<unresolved>{UNRESOLVED})|(?&value)"
)


def same_number(answer: str, reference: str) -> bool | None:
    """Returns None if the reference holds no number."""
    if (wanted := _final_number(reference)) is None:
        return None
    found = _final_number(answer)
    if isinstance(found, str) or isinstance(wanted, str) or found is None:
        return bool(found == wanted)
    return bool(verify(wanted, found, numeric_precision=50))


def _final_number(text: str) -> Any:
    """Returns what the last \\boxed{} holds, or else the last number. What has no value stays a text."""
    for spelling, plain in PLAIN:
        text = regex.sub(spelling, plain, text)
    boxes = [box[1][1:-1] for box in BOXED.finditer(text) if box[1].strip("{ .}")]
    numbers = list(NUMBER.finditer(boxes[-1] if boxes else text))
    if not numbers:
        return None
    last = numbers[-1]
    if last["compound"] and len(numbers if boxes else [last]) == 1:
        return last[0]
    if last["unresolved"] and not boxes:
        return last[0].replace(" ", "")
    return _value(boxes[-1] if boxes else last[0])


def _times_ten_to(power: int) -> str:
    return rf"\times 10^{{{power}}}"


@lru_cache(4096)
def _value(latex: str) -> Any:
    if TOO_LARGE.search(latex):
        return latex
    exact = re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"(\d*)\.(\d+)", _as_fraction, latex))
    values = parse(f"${exact}$", [LatexExtractionConfig()], "no_fallback")
    return values[0] if values else latex


def _as_fraction(decimal: re.Match[str]) -> str:
    """math-verify would round a decimal to six places."""
    return rf"(\frac{{{decimal[1]}{decimal[2]}}}{{{10 ** len(decimal[2])}}})"
