"""Finds the likely cause of a verdict in a run's own figures, and what to try."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from trainer.runs.changes import Line, MeasureChange, could_have_been_right, held_out_change, movement
from trainer.runs.noise import FEWEST_TO_TELL
from trainer.runs.ranking import FEWEST_IN_A_HALF, LOSS, REWARD, Result, block, value_of
from trainer.runs.schema import number

FLATTERED = "those rows also chose the step or the run, or may have been trained on"
FRESH_ROWS = (
    f"hold out over {2 * FEWEST_IN_A_HALF} rows, so that half can choose, "
    "or use `tunestack score --data` on fresh ones"
)
MORE_ROOM = "raise eval.max_new_tokens, and use `tunestack score`"
MEND_SCORES = "correct the score, and use `tunestack score`"
MEND_JUDGE = "give the judge a longer context or a more able model, and use `tunestack score`"
MORE_ROWS = "hold out more rows"
LEARN_FASTER = "raise train.learning_rate or train.epochs"
LEARN_SLOWER = "lower train.learning_rate or train.epochs"
FORGOT = "training has overwritten some of what the model could do"
FORGET_LESS = f"{LEARN_SLOWER}, or mix general rows into data.train"
MEND_BENCHMARKS = "mend the benchmark, remove result.json, and start the run again from its last checkpoint"
# As shares of the figure that they are compared with.
DIVERGED, FELL, TURNED_UP = 1.25, 0.98, 1.05
PLENTY_OF_ROWS = 200


class Cause(NamedTuple):
    """The likely reason for a run's verdict, with advice on what to try."""

    cause: str
    advice: str


def curve_of(lines: Sequence[Line], kept: Any = None) -> dict[str, Any]:
    """Sums up the lines of metrics.jsonl up to the kept step, for `curve` in result.json."""
    steps = [line for line in lines if number(line.get("step")) is not None]
    steps = [line for line in steps if line["step"] <= (number(kept) or line["step"])]

    def series(key: str) -> list[tuple[float, int]]:
        return [(line[key], line["step"]) for line in steps if number(line.get(key)) is not None]

    curve: dict[str, Any] = {}
    name = REWARD if series(REWARD) else LOSS  # GRPO's loss stays near 0.
    if len(values := [value for value, _ in series(name)]) > 1:
        tenth = max(1, len(values) // 10)
        first = fmean(values[:tenth])
        # A loss can diverge within the first tenth.
        curve[f"{name}_first"] = min(first, values[0]) if name == LOSS else first
        curve[f"{name}_last"] = fmean(values[-tenth:])
    if name == LOSS and (held_out := series("eval_loss")):
        curve["eval_loss_lowest"], curve["eval_loss_lowest_step"] = min(held_out)
        curve["eval_loss_last"] = held_out[-1][0]
    return curve


def why_not_measured(result: Result) -> Cause:
    """Returns why a result has nothing to test, in place of a cause."""
    held_out = block(result, "held_out")
    if (rows := number(held_out.get("rows"))) and held_out.get("trained") == rows:
        return Cause(f"all {rows:,} held-out rows were trained on", "hold out rows with other prompts")
    if step := number(result.get("rows_changed_after_step")):
        return Cause(f"its held-out rows differ since step {step}", "use `tunestack score --data`")
    if block(result, "score_errors"):
        return Cause("its scores failed", MEND_SCORES)
    for name in *block(result, "scores"), REWARD, "accuracy", LOSS:
        before, after = (
            number(result.get(f"eval_{name}_{when}", value_of(result, name, when)))
            for when in ("before", "after")
        )
        if before is not None and after is not None:
            moved = movement(name if name in block(result, "scores") else f"held-out {name}", before, after)
            advice = "" if name == "accuracy" else "use `tunestack score`"  # which takes no reward model
            return Cause(f"{moved}, but the run has no values by row to tell that from noise", advice)
    if held_out or block(result, "scores"):
        return Cause("no held-out row has a value both before and after training", "use `tunestack score`")
    if "steps" not in result:
        return Cause("only our trainer measures a run", "")
    advice = "set data.eval or data.eval_fraction, or use `tunestack score --data`"
    return Cause("it has no held-out rows", advice)


def likely(result: Result, change: MeasureChange, lines: Sequence[Line], worse: bool) -> Cause:
    """Returns the first explanation that the run's figures support, for a run that isn't better."""
    curve = {key: value for key, value in block(result, "curve").items() if number(value) is not None}
    first, last = curve.get("loss_first", 0), curve.get("loss_last", 0)
    training = movement("the training loss", first, last) if first > 0 else ""
    held_out, rows = held_out_change(result), change.test.rows
    scored = lines if change.is_score else ()
    cut_off = sum(could_have_been_right(line, "after", change.name) for line in scored)
    looping = sum(bool(block(line, "after_message").get("loops")) for line in scored)

    if diverged := _divergence(result, TURNED_UP if worse else DIVERGED):
        return diverged
    if not worse and change.is_score and change.before == change.after == 1:
        return Cause("every answer was right before training", "hold out harder rows, or keep the start")
    if rows < FEWEST_TO_TELL:
        return Cause(f"it takes at least {FEWEST_TO_TELL} rows to tell any change from noise", MORE_ROWS)
    if turn := _upturn(result, curve):
        return Cause(turn, "set eval.best: loss, lower train.epochs, or add training rows")
    if not worse and training and last > FELL * first:
        return Cause(f"it learned little: {training}", LEARN_FASTER)
    if cut_off > len(lines) / 10 and cut_off >= change.test.worse / 2:
        return Cause(f"{cut_off:,} of {len(lines):,} trained answers ran out of room", MORE_ROOM)
    if looping > len(lines) / 10 and looping >= change.test.worse / 2:
        cause = f"{looping:,} of {len(lines):,} trained answers repeat themselves and never stop"
        return Cause(cause, LEARN_SLOWER if worse else LEARN_FASTER)
    rewards = curve.get("reward_first"), curve.get("reward_last")
    if rewards[0] is not None and rewards[1] is not None and rewards[1] <= rewards[0]:
        advice = "lower train.learning_rate" if worse else "check that a prompt's answers get unequal rewards"
        return Cause(movement("the reward in training", rewards[0], rewards[1]), advice)
    if held_out and held_out.name == LOSS and held_out.worsened and training and last < first:
        advice = f"check that the two are alike; {LEARN_SLOWER}"
        return Cause(f"what it learned from the training rows hurts the held-out ones: {training}", advice)
    if change.is_score and held_out and held_out.improved():
        fit = movement(f"held-out {held_out.name}", held_out.before, held_out.after)
        if worse:
            advice = f"read the rows that got worse, and check that the training answers pass {change.name}"
            return Cause(f"training pulls against {change.name}: {fit}", advice)
        if change.after == 0:
            advice = f"{LEARN_FASTER}, or read the answers to see whether {change.name} is too strict"
            return Cause(f"it is learning, but no answer scores yet: {fit}", advice)
    if worse:
        return Cause("training may have overwritten what the model could do", LEARN_SLOWER)
    if change.test.better + change.test.worse == 0:
        return Cause("training changed no row's value", LEARN_FASTER)
    moved = "some rows got better and some worse"
    if change.is_score:
        moved = f"of {rows:,} rows, {change.test.better:,} got better and {change.test.worse:,} worse"
    if change.gain and rows < PLENTY_OF_ROWS:
        return Cause(f"too few rows to tell so small a change: {moved}", MORE_ROWS)
    return Cause(f"the change is too small to tell: {moved}", f"{LEARN_FASTER}, or add training rows")


def of_forgetting(result: Result) -> Cause:
    """Returns the explanation for a drop in a benchmark."""
    return _divergence(result, DIVERGED) or Cause(FORGOT, FORGET_LESS)


def _divergence(result: Result, share: float) -> Cause | None:
    first, last = (number(block(result, "curve").get(f"loss_{end}")) or 0 for end in ("first", "last"))
    if first <= 0 or last <= share * first:
        return None
    training = movement("the training loss", first, last)
    return Cause(f"training diverged: {training}", "lower train.learning_rate, to a tenth at first")


def _upturn(result: Result, curve: dict[str, Any]) -> str | None:
    """Says so if the held-out loss first fell and then rose again."""
    lowest, step, last = (curve.get(f"eval_loss_{key}") for key in ("lowest", "lowest_step", "last"))
    before = number(value_of(block(result, "choosing") or result, LOSS, "before"))
    if lowest is None or last is None or before is None or lowest >= before or last <= TURNED_UP * lowest:
        return None
    return f"it overfits: the held-out loss fell to {lowest:.4f} at step {step}, and then rose to {last:.4f}"
