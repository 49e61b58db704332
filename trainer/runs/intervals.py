"""Gives the mean of a score with its 95% confidence interval."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from trainer.runs.noise import SIGNIFICANCE_LEVEL

Z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)
STUDENTS_T = {1: 12.706, 2: 4.303, 3: 3.182}  # by degrees of freedom; for more, a series is within 0.3%


@dataclass(frozen=True)
class Estimate:
    """A score's mean over some rows, with the range that the mean over all such rows is likely in."""

    mean: float
    low: float | None
    high: float | None
    """Both are None for a single value that isn't a share."""

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})")


def estimate(values: Sequence[float], units: Sequence[Hashable]) -> Estimate:
    """Values with equal `units` aren't independent, and count as one observation.

    The interval is Wilson's for values of 0 or 1, and otherwise Student's.
    """
    mean, residuals = fmean(values), defaultdict[Hashable, float](float)
    for value, unit in zip(values, units, strict=True):
        residuals[unit] += value - mean
    count = len(residuals)
    if set(values) <= {0, 1}:
        centre, scale = mean + Z**2 / (2 * count), 1 + Z**2 / count
        margin = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2))
        return Estimate(mean, max(0, (centre - margin) / scale), min(1, (centre + margin) / scale))
    if count < 2:
        return Estimate(mean, None, None)
    error = math.sqrt(count / (count - 1) * sum(each**2 for each in residuals.values())) / len(values)
    margin = _students_t(count - 1) * error
    return Estimate(mean, mean - margin, mean + margin)


def _students_t(freedom: int) -> float:
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
    )
    return STUDENTS_T.get(freedom) or Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
