"""Computes the coordinates of the line plots in the page's SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

Item = TypeVar("Item")
Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 56, 504, 10, 206
MOST_POINTS = 300  # on a line, so that the page stays small however long the run


@dataclass(frozen=True)
class Axis:
    """One axis of a plot: its ticks, and the pixels that it spans."""

    ticks: list[float]
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float, *, whole: bool = False) -> Axis:
        """Returns an axis with round ticks that take in all values."""
        low, high = min(values), max(values)
        if math.isclose(low, high):
            high = low + (abs(low) / 10 or 1)
        rough = max((high - low) / 5, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return cls([n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def labels(self) -> list[tuple[float, str]]:
        return [(self.place(t), f"{t:,.0f}" if abs(t) >= 1e4 else f"{t:,.6g}") for t in self.ticks]


@dataclass(frozen=True)
class Plot:
    """A line chart with a line for each run, in the SVG's coordinates."""

    title: str
    x: Axis
    y: Axis
    lines: dict[int, list[Point]]
    """By the run's number."""


def plot(title: str, series: Mapping[int, Sequence[Point]], *, from_zero: bool = False) -> Plot | None:
    """Returns a plot of each run's points, or None if no run has any."""
    lines = {run: _thinned(points) for run, points in series.items() if points}
    if not lines:
        return None
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    x = Axis.around([0, *steps], LEFT, RIGHT, whole=True)
    y = Axis.around([0, *values] if from_zero else values, BOTTOM, TOP)
    placed = {run: [(x.place(a), y.place(b)) for a, b in line] for run, line in lines.items()}
    return Plot(title, x, y, placed)


def stretches(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Splits the items into at most `most` stretches, all but the last of equal length."""
    size = math.ceil(len(items) / most) or 1
    return [items[at : at + size] for at in range(0, len(items), size)]


def _thinned(points: Sequence[Point]) -> list[Point]:
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in stretches(points, MOST_POINTS)]
