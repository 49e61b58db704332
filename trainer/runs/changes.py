"""Tests how each score and the held-out measure changed over a run."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from trainer.runs.noise import SIGNIFICANCE_LEVEL, PairedTest, difference
from trainer.runs.ranking import LOSS, Result, block
from trainer.runs.schema import number

Line = Mapping[str, Any]  # of predictions.jsonl
UNREADABLE_REWARDS = "unreadable_rewards"  # the metric: the share of completions that lack a verdict
LEAST_LOSS_CHANGE = 0.001  # as a share of the loss; a shift that all rows share passes any test


@dataclass(frozen=True)
class MeasureChange:
    """The change of one measure from before training to after, with the paired test of its rows."""

    name: str
    before: float
    after: float
    test: PairedTest
    is_score: bool = False
    short_of_room: int = 0
    """How many untrained answers were cut off while they could still have turned out right."""
    test_given_room: PairedTest | None = None
    """The test in which those answers' rows gain nothing."""
    unreadable: str = ""
    """How many of the judge's verdicts can't be read, in words."""
    worst_case: PairedTest | None = None
    """The test in which those turn out against the trained model."""

    @property
    def gain(self) -> float:
        if self.name != LOSS:
            return self.after - self.before
        gain = self.before - self.after
        return gain if abs(gain) >= LEAST_LOSS_CHANGE * abs(self.before) else 0

    @property
    def worsened(self) -> bool:
        return self.gain < 0 and self.test.p_value < SIGNIFICANCE_LEVEL

    def improved(self, level: float = SIGNIFICANCE_LEVEL) -> bool:
        worst = self.worst_case
        holds = not worst or (worst.total > 0 and worst.p_value < level)
        return self.gain > 0 and self.test.p_value < level and holds

    @property
    def hangs_on_unreadable(self) -> bool:
        """Whether the verdicts that can't be read could undo a gain, or hide a loss."""
        if not (worst := self.worst_case) or self.worsened or self.improved():
            return False
        return (self.gain > 0 and not self.test.within_noise) or (worst.total < 0 and not worst.within_noise)

    def improved_given_room(self, level: float) -> bool:
        test = self.test_given_room
        return not test or (test.total > 0 and test.p_value < level)

    @property
    def text(self) -> str:
        rows = f"{self.test.rows:,} row{'' if self.test.rows == 1 else 's'}"
        name = self.name if self.is_score else f"held-out {self.name}"
        text = f"{movement(name, self.before, self.after)} on {rows} ({self.test.p_text})"
        return f"{text}, with {self.unreadable} unreadable" if self.unreadable else text


def movement(name: str, before: float, after: float) -> str:
    if f"{before:.4f}" == f"{after:.4f}":
        return f"{name} stayed at {after:.4f}"
    return f"{name} {'rose' if after > before else 'fell'} from {before:.4f} to {after:.4f}"


def reported(lines: Sequence[Line], units: Sequence[Hashable] | None = None) -> list[tuple[Hashable, Line]]:
    """Returns the lines that the reported figures come from, each after the unit that it belongs to."""
    units = units or [unit_of(line, position) for position, line in enumerate(lines)]
    marked = zip(units, lines, strict=True)
    return [(unit, line) for unit, line in marked if not (line.get("trained") or line.get("chooses"))]


def unit_of(line: Line, position: int) -> Hashable:
    """The questions of one held-out row are one observation. Earlier releases asked one of each row."""
    row = number(line.get("row"))
    return ("line", position) if row is None else row


def values_of(line: Line, score: str) -> tuple[float | None, float | None]:
    return number(block(line, score).get("before")), number(block(line, score).get("after"))


def score_changes(names: Sequence[str], rows: Sequence[tuple[Hashable, Line]]) -> list[MeasureChange]:
    """Returns the change of each score that has values on both sides."""
    changes = []
    for name in names:
        units, pairs, given_room, short = [], [], [], 0
        for unit, line in rows:
            before, after = values_of(line, name)
            if before is None or after is None:
                continue
            lacked_room = could_have_been_right(line, "before", name)
            short += lacked_room
            units.append(unit)
            pairs.append((before, after))
            given_room.append((before, min(before, after) if lacked_room else after))
        if test := difference(pairs, units):
            first, last = (math.fsum(side) / len(pairs) for side in zip(*pairs, strict=True))
            change = MeasureChange(name, first, last, test, True, short, difference(given_room, units))
            changes.append(_with_unreadable(change, rows))
    return changes


def _with_unreadable(change: MeasureChange, rows: Sequence[tuple[Hashable, Line]]) -> MeasureChange:
    """A verdict is from 0 to 1, which bounds what one that can't be read would have been."""
    if not any(block(line, change.name).get("unreadable") for _, line in rows):
        return change
    pairs = [values_of(line, change.name) for _, line in rows]
    worst = [(1 if before is None else before, after or 0) for before, after in pairs]
    count = f"{sum(pair.count(None) for pair in pairs):,} of {2 * len(pairs):,} verdicts"
    return replace(change, unreadable=count, worst_case=difference(worst, [unit for unit, _ in rows]))


def held_out_change(result: Result) -> MeasureChange | None:
    """Reads the test of the held-out loss, reward or accuracy, which only the trainer can make."""
    stated = block(result, "held_out_test")
    name = str(stated.get("by"))
    values: list[Any] = [number(result.get(f"eval_{name}_{when}")) for when in ("before", "after")]
    test = stored_test(stated)
    if not test or None in values:
        return None
    change = MeasureChange(name, values[0], values[1], test)
    shares = [number(result.get(f"eval_{UNREADABLE_REWARDS}_{when}")) or 0 for when in ("before", "after")]
    if not any(shares):
        return change
    # Which rows they belong to isn't known, so this bounds the mean, and claims no loss.
    holds = change.gain > sum(shares) * abs(number(result.get("judge_weight")) or 1)
    worst = test if holds else replace(test, total=0, p_value=1)
    return replace(change, unreadable=f"{sum(shares) / 2:.1%} of the verdicts", worst_case=worst)


def stored_test(stated: Mapping[str, Any]) -> PairedTest | None:
    values: list[Any] = [number(stated.get(each.name)) for each in fields(PairedTest)]
    return None if None in values else PairedTest(*values)


def is_cut_off(line: Line, when: str) -> bool:
    """Earlier releases didn't record it, and then only reasoning that never ends shows it."""
    if message := block(line, f"{when}_message"):
        return bool(message.get("cut_off"))
    text = str(line.get(when))
    return "<think>" in text and "</think>" not in text


def could_have_been_right(line: Line, when: str, score: str) -> bool:
    """Tells whether an answer was cut off, and more room might have given it a higher score."""
    if not is_cut_off(line, when):
        return False
    message, reference = block(line, f"{when}_message"), str(line.get("reference", "")).strip()
    said = str(message.get("content") or "").strip()
    if message.get("loops"):
        return False
    if not said or "<tool_call>" in reference:  # A call may follow any text.
        return True
    if score == "exact_match":
        return reference.startswith(said[:-1])  # The last character may be half written.
    if score.partition(".")[0] in ("json", "json_fields") and reference.startswith(("{", "[", "`")):
        return said.startswith(("{", "[", "`"))
    return True
