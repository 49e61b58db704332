"""Says whether a finished run is better than its start, by a paired test on its reported rows."""

from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from trainer.runs import causes
from trainer.runs.benchmarks import benchmark_changes
from trainer.runs.changes import Line, MeasureChange, held_out_change, reported, score_changes
from trainer.runs.noise import SIGNIFICANCE_LEVEL
from trainer.runs.ranking import Result, block, is_flattered

BETTER, WORSE, UNCLEAR, NOT_MEASURED = "better", "worse", "no clear change", "not measured"
HEADLINES = {
    BETTER: "better than its start",
    WORSE: "worse than its start",
    UNCLEAR: "no clear change, so no better than its start",
    NOT_MEASURED: "not measured",
}


@dataclass(frozen=True)
class Verdict:
    """The judgement of whether a finished run is better than its start, with its evidence."""

    outcome: str
    evidence: str
    """The figures that it rests on, or why there are none."""
    cause: str = ""
    advice: str = ""
    by: str | None = None
    """The score, the held-out measure or the benchmark that decided."""

    @classmethod
    def of(cls, result: Result | None) -> "Verdict | None":
        """Returns the one that the result holds, if it holds one."""
        stated = block(result, "verdict")
        if str(stated.get("outcome")) not in HEADLINES:
            return None
        texts = {key: str(stated.get(key) or "") for key in ("evidence", "cause", "advice")}
        return cls(stated["outcome"], **texts, by=str(stated["by"]) if stated.get("by") else None)

    @property
    def headline(self) -> str:
        return HEADLINES[self.outcome]

    @property
    def details(self) -> list[str]:
        named = ("likely cause", self.cause), ("to try", self.advice)
        return [f"{name}: {text}" for name, text in named if text]

    @property
    def lines(self) -> list[str]:
        return [f"{self.headline}: {self.evidence}", *self.details]

    def flattered(self) -> "Verdict":
        """Returns the verdict for figures whose rows also chose, which can't show that a run is better."""
        if self.outcome != BETTER:
            return self
        evidence = f"{self.evidence}, but {causes.FLATTERED}"
        return Verdict(NOT_MEASURED, evidence, advice=causes.FRESH_ROWS, by=self.by)


def worse(result: Result) -> str | None:
    """Returns the clause that says that a result is worse than its start, and why. None if it isn't."""
    verdict = Verdict.of(result)
    if not verdict or verdict.outcome != WORSE:
        return None
    return verdict.lines[0] + (f" (likely cause: {verdict.cause})" if verdict.cause else "")


def with_verdict(
    result: Result, predictions: Sequence[Line], units: Sequence[Hashable] | None = None
) -> dict[str, Any]:
    """Returns the result with its verdict, and the test of each score that it comes from.

    `predictions` are the lines of predictions.jsonl. Those with equal `units`, or else of one row, are one
    observation.
    """
    rows = reported(predictions, units)
    scores = score_changes(list(block(result, "scores")), rows)
    verdict = _decide(result, scores, [line for _, line in rows])
    if is_flattered(result) or result.get("rows_changed_after_step"):
        verdict = verdict.flattered()
    verdict = _with_benchmarks(verdict, result)
    tests = {change.name: asdict(change.test) for change in scores}
    return {**result, "score_tests": tests, "verdict": asdict(verdict)}


def _with_benchmarks(verdict: Verdict, result: Result) -> Verdict:
    """A benchmark can only count against a run, which is better only by its own rows."""
    if drops := [each for each in benchmark_changes(result) if each.worsened]:
        evidence = ", and ".join(each.text for each in drops)
        if verdict.outcome == WORSE:
            return replace(verdict, evidence=f"{verdict.evidence}, and {evidence}")
        though = f", though {verdict.evidence}" if verdict.outcome == BETTER else ""
        return Verdict(WORSE, evidence + though, *causes.of_forgetting(result), by=drops[0].benchmark)
    if verdict.outcome == BETTER and (failed := ", ".join(block(result, "benchmark_errors"))):
        evidence = f"{verdict.evidence}, but the benchmark {failed} failed"
        return Verdict(NOT_MEASURED, evidence, advice=causes.MEND_BENCHMARKS, by=verdict.by)
    return verdict


def _decide(result: Result, scores: list[MeasureChange], lines: list[Line]) -> Verdict:
    held_out = held_out_change(result)
    changes = scores or ([held_out] if held_out else [])
    if not changes:
        evidence, advice = causes.why_not_measured(result)
        return Verdict(NOT_MEASURED, evidence, advice=advice)

    def explained(outcome: str, change: MeasureChange, evidence: str) -> Verdict:
        cause = causes.likely(result, change, lines, worse=outcome == WORSE)
        return Verdict(outcome, evidence, *cause, by=change.name)

    # Each further score is another chance to be lucky, so it has to clear a higher bar than the first.
    levels = [SIGNIFICANCE_LEVEL] + [SIGNIFICANCE_LEVEL / len(changes)] * (len(changes) - 1)
    gains = [(each, level) for each, level in zip(changes, levels, strict=True) if each.improved(level)]
    if losses := [each for each in changes if each.worsened]:
        though = f", though {gains[0][0].text}" if gains else ""
        return explained(WORSE, losses[0], losses[0].text + though)
    if gains and (failed := ", ".join(block(result, "score_errors"))):  # which may be the worse for it
        evidence = f"{gains[0][0].text}, but the score {failed} failed"
        return Verdict(NOT_MEASURED, evidence, advice=causes.MEND_SCORES, by=gains[0][0].name)
    if open_change := next((each for each in changes if each.hangs_on_unreadable), None):
        return Verdict(NOT_MEASURED, open_change.text, advice=causes.MEND_JUDGE, by=open_change.name)
    for change, level in gains:
        if change.improved_given_room(level):
            return Verdict(BETTER, change.text, by=change.name)
    if gains:
        change = gains[0][0]
        evidence = f"{change.text}, but {change.short_of_room:,} untrained answers ran out of room"
        return Verdict(NOT_MEASURED, evidence, advice=causes.MORE_ROOM, by=change.name)
    if held_out and held_out.worsened and all(each.before == each.after == 0 for each in scores):
        return explained(WORSE, held_out, f"{held_out.text}, and no score could fall below 0")
    return explained(UNCLEAR, changes[0], changes[0].text)
