"""Reads a run's held-out figures: from its result, or else from its latest evaluation."""

from trainer.runs.changes import number
from trainer.runs.ranking import LOSS, REWARD, block, caveats, metric_of, value_of
from tunestack.runs.record import Record, numbers

Figure = dict[str, float | None]  # `before` and `after` training
WHEN = "before", "after"


def figures(record: Record) -> dict[str, Figure]:
    """Returns the held-out loss, the reward and then the scores, as far as the run has them."""
    result = record.result or {}
    names = LOSS, REWARD, *block(result, "scores")
    found = {name: {when: number(value_of(result, name, when)) for when in WHEN} for name in names}
    if (
        not block(result, "held_out")
        and found[LOSS]["after"] is None
        and (line := _latest_evaluation(record))
    ):
        prefix = metric_of("")
        scores = [key.removeprefix(prefix) for key in line if key.startswith(prefix)]
        for name in LOSS, REWARD, *scores:
            found.setdefault(name, dict.fromkeys(WHEN))["after"] = line.get(metric_of(name))
    return {name: each for name, each in found.items() if name not in (LOSS, REWARD) or has_value(each)}


def has_value(figure: Figure) -> bool:
    return any(value is not None for value in figure.values())


def best_step(record: Record) -> int | None:
    """Returns the step that `eval.best` kept."""
    step = numbers(block(record.result, "best")).get("step")
    return None if step is None else int(step)


def note_on_result(record: Record) -> str:
    """Says how a finished run ended, which step it kept, what became of its rows, and which scores failed."""
    result, kept = record.result or {}, best_step(record)
    parts = ["eval.patience stopped it early"] if result.get("stopped_early") else []
    if kept is not None:
        parts.append(f"it kept step {kept}, the best by {result['best'].get('by')}")
    errors = [
        f"{why}; correct it, and use `tunestack score`" for why in block(result, "score_errors").values()
    ]
    return "\n".join(filter(None, ["; ".join(parts), *caveats(result), *errors]))


def _latest_evaluation(record: Record) -> dict[str, float] | None:
    def latest(lines: list[dict[str, float]]) -> dict[str, float] | None:
        return next((line for line in reversed(lines) if metric_of(LOSS) in line), None)

    data = block(block(record.description, "recipe"), "data")
    evaluates = data.get("eval") or data.get("eval_fraction")  # Only then is the whole file worth reading.
    return latest(record.recent_metrics) or (latest(record.metrics) if evaluates else None)
