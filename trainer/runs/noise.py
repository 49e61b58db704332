"""Tells whether two sets of values on the same rows differ by more than chance."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

SIGNIFICANCE_LEVEL = 0.05
FEWEST_TO_TELL = 6  # rows; five that all change one way give p = 1/16
# Up to so many differences, of one size or of any sizes, the p-value is exact.
EXACT_EQUAL, EXACT_ANY = 1000, 15


@dataclass(frozen=True)
class PairedTest:
    """The outcome of a paired significance test of two sets of values on the same rows."""

    rows: int
    """How many have a value on both sides."""
    better: int
    worse: int
    p_value: float
    total: float
    """The sum of the changes."""

    @property
    def within_noise(self) -> bool:
        return self.p_value >= SIGNIFICANCE_LEVEL

    @property
    def p_text(self) -> str:
        return "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"


def difference(
    pairs: Iterable[tuple[float | None, float | None]], units: Sequence[Hashable] | None = None
) -> PairedTest | None:
    """Compares each pair's second value with its first. Returns None if no pair has both.

    Pairs with equal `units` aren't independent, so their changes are added up and count as one row.
    """
    sums: dict[Hashable, float] = {}
    for position, (first, second) in enumerate(pairs):
        if first is not None and second is not None:
            unit = units[position] if units else position
            sums[unit] = sums.get(unit, 0) + (second - first)
    if not (changes := list(sums.values())):
        return None
    better, worse = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    return PairedTest(len(changes), better, worse, sign_flip_p_value(changes), math.fsum(changes))


def sign_flip_p_value(differences: Sequence[float]) -> float:
    """Runs a two-sided paired permutation test of the mean. On scores of 0 or 1, it is McNemar's test."""
    largest = max(map(abs, differences), default=0)
    scaled = [each / largest for each in differences if each]
    count, observed = len(scaled), abs(sum(scaled))
    if count <= EXACT_EQUAL and all(abs(each) == 1 for each in scaled):
        fewer = round(count - observed) // 2
        return min(1.0, 2 * sum(math.comb(count, k) for k in range(fewer + 1)) / (1 << count))
    if count <= EXACT_ANY:
        totals = [0.0]
        for each in scaled:
            totals = [total + signed for total in totals for signed in (each, -each)]
        return sum(abs(total) >= observed - 1e-9 for total in totals) / len(totals)
    return math.erfc(observed / math.sqrt(2 * sum(each * each for each in scaled)))
