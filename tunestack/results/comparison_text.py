"""Writes a comparison of two models for a terminal, for a pull request, and as JSON."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from trainer.datasets.rows import counted
from trainer.runs.comparison import TOO_FEW, UNCHECKED, ComparedAnswers, ComparedScore, ModelComparison
from trainer.runs.ranking import FEWEST_IN_A_HALF
from trainer.runs.verdict import BETTER, UNCLEAR, WORSE
from tunestack.plan.review.spans import code

SHOWN_ROWS, SHOWN_CHARACTERS = 10, 200
TITLES = "Score", "Old (95% interval)", "New (95% interval)", "Better", "Worse", "Paired test"
HEADLINES = {
    BETTER: "{new} is better than {old}",
    WORSE: "{new} is worse than {old}",
    UNCLEAR: "{new} is neither better nor worse than {old}, beyond noise",
    TOO_FEW: "The rows are too few to tell {new} from {old}",
    UNCHECKED: "{new} can't be told from {old}",
}


def as_text(comparison: ModelComparison) -> str:
    rows = [TITLES, *(_cells(score, str) for score in comparison.scores())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if rows[1:] else []
    worsened = comparison.worsened
    shown = [_row_in_words(each) for each in worsened[:SHOWN_ROWS]]
    if worsened[SHOWN_ROWS:]:
        shown.append(f"--json lists the other {len(worsened) - SHOWN_ROWS:,}.")
    parts = _headline(comparison, str), "\n".join(table), "\n".join(_account(comparison, str)), *shown
    return "\n\n".join(filter(None, parts))


def as_markdown(comparison: ModelComparison) -> str:
    """Has figures and counts, and no row's text, nor the judge's reasons, which may quote it."""
    rows = [TITLES, ("---", *["--:"] * 4, "---"), *(_cells(score, code) for score in comparison.scores())]
    table = [f"| {' | '.join(row)} |" for row in rows] if rows[2:] else []
    parts = f"### {_headline(comparison, code)}", "\n".join(table), "\n".join(_account(comparison, code))
    return "\n\n".join(filter(None, parts))


def as_json(comparison: ModelComparison) -> dict[str, Any]:
    return {
        "old": comparison.old,
        "new": comparison.new,
        "verdict": comparison.verdict,
        "rows": comparison.rows,
        "unseen_rows": comparison.unseen,
        "seen_rows": comparison.seen,
        "unchecked": list(comparison.unchecked),
        "cut_off": dict(zip(("old", "new"), comparison.cut_off, strict=True)),
        "unreadable": comparison.unreadable,
        "scores": {
            score.name: {"old": asdict(score.old), "new": asdict(score.new), "test": asdict(score.test)}
            for score in comparison.scores()
        },
        "worse_rows": [
            {key: getattr(each, key) for key in ("place", "prompt", "reference", "old", "new", "fallen")}
            | ({"reason": each.reason} if each.reason else {})
            for each in comparison.worsened
        ],
    }


def _headline(comparison: ModelComparison, quote: Callable[[str], str]) -> str:
    return HEADLINES[comparison.verdict].format(old=quote(comparison.old), new=quote(comparison.new))


def _cells(score: ComparedScore, quote: Callable[[str], str]) -> tuple[str, ...]:
    test, outcome = score.test, "within noise" if score.outcome == UNCLEAR else score.outcome
    counts = f"{test.better:,}", f"{test.worse:,}"
    return quote(score.name), str(score.old), str(score.new), *counts, f"{outcome}, {test.p_text}"


def _account(comparison: ModelComparison, quote: Callable[[str], str]) -> list[str]:
    worse = len({each.unit for each in comparison.worsened})
    lines = [
        f"Both answered {counted(comparison.rows, 'distinct prompt')}, and {worse:,} got worse in some score."
    ]
    if comparison.seen:
        lines.append(
            f"Left out: {counted(comparison.seen, 'row')} on which one of them was trained or chosen."
        )
    if any(comparison.cut_off):
        old, new = comparison.cut_off
        lines.append(f"Of the old answers {old:,} ran out of room, and of the new ones {new:,}.")
    if comparison.judged:
        lines.append(
            f"{quote(comparison.judged)} is each model's share of the wins, over both orders of a pair."
        )
    if comparison.unreadable:
        lines.append(
            f"The judge's verdict on {comparison.unreadable:,} of {counted(len(comparison.answers), 'pair')} "
            "can't be read. The figures leave those out, and the conclusion allows for any outcome of them."
        )
    if comparison.unchecked:
        runs = " and ".join(map(quote, comparison.unchecked))
        lines.append(f"Not all training rows of {runs} are known, so these rows may be among them.")
    elif comparison.verdict == TOO_FEW:
        lines.append(f"Name at least {FEWEST_IN_A_HALF} rows that neither has seen, with --data.")
    elif comparison.is_all_zero:
        lines.append(
            "Both score 0 on every row, so a fall couldn't show. Choose another score, with --score."
        )
    return lines


def _row_in_words(row: ComparedAnswers) -> str:
    def short(text: str) -> str:
        printable = "".join(letter if letter.isprintable() else " " for letter in text)
        return printable if len(printable) <= SHOWN_CHARACTERS else f"{printable[:SHOWN_CHARACTERS]}..."

    parts = {"prompt": row.prompt, "reference": row.reference, "old": row.old, "new": row.new}
    lines = [f"  {name + ':':<11}{short(text)}" for name, text in parts.items()]
    if row.reason:
        lines.append(f"  {'judge:':<11}{short(row.reason)} (old was first)")
    return "\n".join([f"{row.place} got worse in {', '.join(row.fallen)}", *lines])
