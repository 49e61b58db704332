"""Compares a benchmark's rows before and after training, and reads that comparison from a result."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from trainer.runs.changes import LEAST_LOSS_CHANGE, movement, stored_test
from trainer.runs.noise import SIGNIFICANCE_LEVEL, PairedTest, difference
from trainer.runs.ranking import Result, block
from trainer.runs.schema import number

BENCHMARKS_JSON = "benchmarks.json"  # in the run folder
NO_FILTER = ",none"  # ends lm-eval's name for a metric that has no filter


@dataclass(frozen=True)
class Measurement:
    """One model's outcome on a task of lm-eval, or on a group that has figures of its own."""

    figures: dict[str, float]
    """lm-eval's, by its names for them."""
    metric: str
    """The figure that is tested."""
    higher_is_better: bool
    limit: int
    values: list[float]
    """Each row's share in that figure. Higher is better."""
    fingerprint: str
    """Of those rows."""

    def compared_with(self, after: "Measurement") -> dict[str, Any] | None:
        """Returns an entry of `benchmarks` in result.json, or None if the two aren't of the same rows."""
        if (self.metric, self.fingerprint) != (after.metric, after.fingerprint):
            return None
        test = difference(zip(self.values, after.values, strict=True))
        figures = {
            key: {"before": each, "after": after.figures.get(key)} for key, each in self.figures.items()
        }
        keys = {"metric": self.metric, "higher_is_better": self.higher_is_better, "limit": self.limit}
        return keys | {"figures": figures, "test": asdict(test)} if test else None


@dataclass(frozen=True)
class BenchmarkChange:
    """The change of a benchmark's tested figure from before training to after."""

    benchmark: str
    metric: str
    before: float
    after: float
    higher_is_better: bool
    test: PairedTest
    level: float
    """Of significance. Each further benchmark is another chance of a drop by luck, and lowers it."""

    @property
    def name(self) -> str:
        return f"{self.benchmark} {self.metric}"

    @property
    def finding(self) -> str:
        gain = self.after - self.before if self.higher_is_better else self.before - self.after
        is_real = abs(gain) >= LEAST_LOSS_CHANGE * abs(self.before) and gain * self.test.total > 0
        if not is_real or self.test.p_value >= self.level:
            return "within noise"
        return "better" if gain > 0 else "worse"

    @property
    def worsened(self) -> bool:
        return self.finding == "worse"

    @property
    def text(self) -> str:
        return (
            f"{movement(self.name, self.before, self.after)} on {self.test.rows:,} rows ({self.test.p_text})"
        )


def benchmark_changes(result: Result | None) -> list[BenchmarkChange]:
    stated, changes = block(result, "benchmarks"), []
    for name in stated:
        own = block(stated, name)
        figure: Mapping[str, Any] = block(block(own, "figures"), metric := str(own.get("metric")))
        before, after = number(figure.get("before")), number(figure.get("after"))
        if before is not None and after is not None and (test := stored_test(block(own, "test"))):
            higher, level = own.get("higher_is_better") is not False, SIGNIFICANCE_LEVEL / len(stated)
            changes.append(
                BenchmarkChange(name, metric.removesuffix(NO_FILTER), before, after, higher, test, level)
            )
    return changes
