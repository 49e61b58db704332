"""Reads and ranks finished runs' held-out results."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

LOSS, REWARD = "loss", "reward"  # Any other criterion is the name of a score.
FEWEST_IN_A_HALF = 20  # of the held-out rows, when one half chooses and the other is reported
FLATTERED = "the rows that give these figures also chose the step or the run, or were trained on"
Result = Mapping[str, Any]


def metric_of(criterion: str) -> str:
    """Returns the criterion's key in metrics.jsonl."""
    return f"eval_{criterion}" if criterion in (LOSS, REWARD) else f"eval_scores/{criterion}"


def block(values: Result | None, key: str) -> dict[str, Any]:
    """Returns the object under a key, or {} if a script has put something else there."""
    found = (values or {}).get(key)
    return found if isinstance(found, dict) else {}


def value_of(result: Result, criterion: str, when: str = "after") -> float | None:
    """Reads a criterion from result.json, `before` or `after` training. Returns None if it is missing."""
    if criterion in (LOSS, REWARD):
        value = result.get(f"eval_{criterion}_{when}")
    else:
        value = block(block(result, "scores"), criterion).get(when)
    return value if isinstance(value, int | float) else None


def is_flattered(result: Result) -> bool:
    """A result that doesn't say is so if a step was chosen."""
    return bool(block(result, "held_out").get("flattered", result.get("best") or result.get("stopped_early")))


def badness(value: float, criterion: str) -> float:
    """Returns a key that sorts the better value first: a lower loss, and a higher reward or score."""
    return value if criterion == LOSS else -value


def comparable(results: Mapping[str, Result], criterion: str) -> dict[str, Result]:
    """Returns the results that have the criterion, if the same rows gave it to all of them, and else none.

    A result that doesn't name its rows took them as the files have them, so no hash may have chosen others'.
    """
    valued = {run: result for run, result in results.items() if value_of(result, criterion) is not None}
    key = "fingerprint" if criterion in (LOSS, REWARD) else "scored_fingerprint"
    named = [result for result in valued.values() if key in block(result, "held_out")]
    if len({str(result["held_out"][key]) for result in named}) > 1:
        return {}
    return {} if len(named) < len(valued) and any(_by_hash(each, criterion) for each in named) else valued


def _by_hash(result: Result, criterion: str) -> bool:
    held_out, scored = _counts(result, "held_out"), (block(result, "all_rows") or result).get("scored_rows")
    sampled = criterion not in (LOSS, REWARD) and scored != held_out["rows"]
    return bool(
        held_out["by_hash"] or held_out["trained"] or sampled or result.get("rows_changed_after_step")
    )


def has_choosing_rows(results: Mapping[str, Result], criterion: str) -> bool:
    """Tells whether rows can choose among these runs that none of their reported figures come from."""
    rows = {str(block(result, "held_out").get("choosing")) for result in results.values()}
    values = [value_of(block(result, "choosing"), criterion) for result in results.values()]
    return len(rows) == 1 and None not in values


def ranked(results: Mapping[str, Result], criterion: str) -> list[str]:
    """Returns the ids of the comparable runs, best first. Ties go by loss, and then by id."""
    results, keys = comparable(results, criterion), {}
    part = "choosing" if has_choosing_rows(results, criterion) else "all_rows"
    for run, result in results.items():
        figures = block(result, part) or result
        keys[run] = badness(value_of(figures, criterion) or 0, criterion), value_of(figures, LOSS) or 0, run
    return sorted(keys, key=keys.__getitem__)


def caveats(result: Result) -> list[str]:
    """Returns what a reader of a result's figures must know of its rows."""
    held_out, rows, lines = _counts(result, "held_out"), _counts(result, "rows"), []
    if rows["cut"] or rows["dropped"]:
        lines.append(f"of {rows['read']:,} rows, {rows['cut']:,} were cut and {rows['dropped']:,} dropped")
    if held_out["trained"]:
        share = f"{held_out['trained']:,} of {held_out['rows']:,} held-out rows"
        counted = "count in the loss" if held_out["trained_in_loss"] else "aren't counted"
        lines.append(f"{share} were trained on, and {counted}")
    if held_out["choosing"]:
        share = f"{held_out['choosing']:,} of {held_out['rows']:,} held-out rows"
        lines.append(f"{share} chose the step or the run, so the figures are those of the others")
    if (cut := _counts(result, "cut_off")).total():
        lines.append(
            f"of {result.get('scored_answers')} answers, {cut['before']} ran out of room before training and "
            f"{cut['after']} after; they are scored as far as they got, and eval.max_new_tokens sets the room"
        )
    if (unreadable := _counts(result, "unreadable")).total():
        lines.append(
            f"of the judge's verdicts on {result.get('scored_answers')} answers, {unreadable['before']} "
            f"can't be read before training and {unreadable['after']} after; its figures leave them out"
        )
    shares = [result.get(f"eval_unreadable_rewards_{when}") for when in ("before", "after")]
    if any(shares) and all(isinstance(share, int | float) for share in shares):
        lines.append(
            f"of the judge's verdicts for the held-out reward, {shares[0]:.1%} can't be read before "
            f"training and {shares[1]:.1%} after"
        )
    if failed := result.get("unscored_evaluations"):
        lines.append(
            f"the score that chooses the step failed at {failed} of the evaluations, which it left out"
        )
    if failed := ", ".join(block(result, "benchmark_errors")):
        lines.append(f"the benchmark {failed} failed after training; result.json says why")
    if held_out["unchecked"]:
        lines.append("an earlier run's rows can't be found, so it may have trained on the held-out ones")
    if step := result.get("rows_changed_after_step"):
        lines.append(f"its rows differ since step {step}, so its held-out figures no longer compare")
    return lines


def _counts(result: Result, key: str) -> Counter[str]:
    return Counter({name: value for name, value in block(result, key).items() if isinstance(value, int)})


Lines = Sequence[Mapping[str, float]]


def best_step(lines: Lines, criterion: str, until: float = math.inf) -> int | None:
    """Returns the earliest of the best steps up to `until`, or None if none has been measured."""
    metric = metric_of(criterion)
    measured = [line for line in lines if metric in line and line["step"] <= until]
    best = min(measured, key=lambda line: badness(line[metric], criterion), default=None)
    return int(best["step"]) if best else None


def evaluations_since_best(lines: Lines, criterion: str) -> int:
    best, metric = best_step(lines, criterion) or 0, metric_of(criterion)
    return sum(metric in line for line in lines[best:])
