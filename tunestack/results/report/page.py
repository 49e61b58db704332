"""Gathers what the report says about some runs. `page.html` lays it out, and escapes every value."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from statistics import median
from typing import Any

import jinja2

from stacks.config.document import flattened
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED
from trainer.runs.benchmarks import benchmark_changes
from trainer.runs.billed_time import BILLED_SECONDS, STARTS
from trainer.runs.ending import of_attempt
from trainer.runs.prompted import PromptedResult
from trainer.runs.ranking import block, metric_of
from trainer.runs.record import RunRecord
from trainer.runs.schema import numbers
from tunestack.results.report.answers import AnswerComparison, compare_answers, message
from tunestack.results.report.plots import MOST_POINTS, Plot, Point, plot, stretches
from tunestack.runs.handle import RunHandle
from tunestack.runs.same_rows import OTHER_ROWS, groups
from tunestack.runs.status import DAMAGED, RunStatus
from tunestack.runs.sweeps import Overview, swept_text
from tunestack.runs.table import (
    UNKNOWN,
    cells,
    duration,
    figure_text,
    footnote,
    outcome_text,
    shown_figures,
    title_of,
)

MEASURES = {
    "loss": "Training loss",
    "eval_loss": "Held-out loss",
    "reward": "Reward",
    "eval_reward": "Held-out reward",
}
SPEED_POINTS = 40
# Of run.json, what is no setting, or follows from the others.
NOT_SETTINGS = (
    "format",
    "run",
    "recipe",
    "chosen",
    "parameters",
    "steps",
    "wandb_run_id",
    BILLED_SECONDS,
    STARTS,
)
ENDS = {
    EXIT_INTERRUPTED: "interrupted",
    EXIT_FAILED: "failed",
    EXIT_BAD_INPUT: "stopped or failed",
    None: "lost without notice",
}


def page(shown: Overview) -> str:
    runs, statuses = shown.runs, shown.statuses
    records = [found.record for found in runs]
    compared = {}
    for run, record in enumerate(records):
        if answers := compare_answers(statuses[run], record.judged, record.predictions()):
            compared[run] = answers
    ids = [found.id for found in runs]
    # One run may have been made twice, as on a laptop and on a cluster.
    names = [str(found.files) if ids.count(found.id) > 1 else found.id for found in runs]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        names=names,
        verdicts=[(run, now.verdict) for run, now in enumerate(statuses) if now.verdict],
        damaged=[(run, now.note) for run, now in enumerate(statuses) if now.state == DAMAGED],
        rankings=[sweep.verdict() for sweep in shown.sweeps],
        results=[
            list(_results({run: statuses[run] for run in group}, compared))
            for group in groups([now.measured_on for now in statuses])
        ],
        other_rows=OTHER_ROWS,
        prompted=[(run, row) for run, record in enumerate(records) for row in _against_prompting(record)],
        benchmarks=[(run, row) for run, record in enumerate(records) for row in _benchmarks(record)],
        footnote=footnote(statuses),
        message=message,
        notes=[(run, now.note) for run, now in enumerate(statuses) if now.note and now.state == "finished"],
        swept=list(map(swept_text, statuses)),
        compared=compared,
        summaries=list(enumerate(map(_summary, runs, statuses, _device_use(records)))),
        billed=[(run, row) for run, record in enumerate(records) if (row := _billed_time(record))],
        plots=list(filter(None, _plots(records, _curve_groups(runs, statuses)))),
        resumed=[[start.step for start in record.starts[1:]] for record in records],
        settings=_differences(records),
        interruptions=[(run, row) for run, record in enumerate(records) for row in _interruptions(record)],
        samples=_samples({run: record for run, record in enumerate(records) if run not in compared}),
    )


def _results(
    runs: Mapping[int, RunStatus], compared: Mapping[int, AnswerComparison]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each run's number, and its row in a table of figures that come from the same held-out rows."""
    statuses = list(runs.values())
    keys = dict.fromkeys(key for now in statuses for key in now.swept)
    figures = dict.fromkeys([*shown_figures(statuses), *(name for now in statuses for name in now.held_out)])
    for run, now in runs.items():
        row = {"Rank": str(now.rank or UNKNOWN)} if any(each.rank for each in statuses) else {}
        row |= {key: str(now.swept.get(key, UNKNOWN)) for key in keys}
        row |= {"State": now.state, "Steps": cells(now)[2]}
        for name in figures:
            change = compared[run].differences.get(name) if run in compared else None
            noise = " (within noise)" if change and change.within_noise else ""
            row[title_of(name)] = figure_text(now, name, "→") + noise
        yield run, row | ({"Verdict": outcome_text(now)} if any(each.verdict for each in statuses) else {})


def _against_prompting(record: RunRecord) -> Iterator[dict[str, str]]:
    if prompted := PromptedResult.of(record.result):
        fewer = f" (fewer in {prompted.fewer_shots:,} of the rows)" if prompted.fewer_shots else ""
        for score in prompted.scores:
            yield {
                "Score": score.name,
                "Shots": f"{prompted.shots:,}{fewer}",
                "Prompted": f"{score.prompted:.4f}",
                "Tuned": f"{score.tuned:.4f}",
                "Rows": f"{score.test.rows:,}",
                "Paired test": f"{score.finding} ({score.test.p_text})",
            }


def _benchmarks(record: RunRecord) -> Iterator[dict[str, str]]:
    for change in benchmark_changes(record.result):
        yield {
            "Benchmark": change.benchmark,
            "Metric": change.metric,
            "Before": f"{change.before:.4f}",
            "After": f"{change.after:.4f}",
            "Rows": f"{change.test.rows:,}",
            "Paired test": f"{change.finding} ({change.test.p_text})",
        }


def _curve_groups(runs: Sequence[RunHandle], statuses: Sequence[RunStatus]) -> list[list[int]]:
    """Groups the held-out curves by their rows. An unfinished run has those of a finished sibling."""

    def data_of(found: RunHandle) -> tuple[str, str]:
        return found.experiment, str(found.record.description.get("data_fingerprint", found.id))

    pairs = list(zip(runs, statuses, strict=True))
    finished = {data_of(found): now.measured_on for found, now in pairs if now.verdict}
    rows = []
    for found, now in pairs:
        rows.append(now.measured_on if now.verdict else finished.get(data_of(found), now.measured_on))
    return groups(rows)


def _device_use(records: Sequence[RunRecord]) -> Iterator[dict[str, str]]:
    """Yields each run's further cells. Scripts and earlier releases record neither figure."""
    shares = [[share for _, share in _series(record, "mfu")] for record in records]
    peaks = [[size for _, size in _memory(record)] for record in records]
    for share, peak in zip(shares, peaks, strict=True):
        row = {"Median MFU": f"{median(share):.0%}" if share else UNKNOWN} if any(shares) else {}
        yield row | ({"Peak GiB": f"{max(peak):.1f}" if peak else UNKNOWN} if any(peaks) else {})


def _summary(found: RunHandle, now: RunStatus, device_use: dict[str, str]) -> dict[str, str]:
    record = found.record
    _, _, _, loss, _, cost, restarts, _ = cells(now)
    tokens, seconds = (sum(line.get(key, 0) for line in record.metrics) for key in ("tokens", "seconds"))
    return {
        "Last loss": loss,
        "Tokens/s": f"{tokens / seconds:,.0f}" if tokens and seconds else UNKNOWN,
        **device_use,
        "Wall time": duration(sum(start.seconds for start in record.starts)) if record.starts else UNKNOWN,
        "Restarts": restarts,
    } | ({"Cost": cost} if found.site.target else {})


def _billed_time(record: RunRecord) -> dict[str, str]:
    """Returns a run's row of the phases. Scripts and earlier releases record none."""
    phases = record.billed_seconds or {}
    if not (total := sum(phases.values())):
        return {}
    parts = {phase.title(): f"{duration(each)} ({each / total:.0%})" for phase, each in phases.items()}
    return {"Billed time": duration(total), **parts}


def _series(record: RunRecord, measure: str) -> list[Point]:
    before = numbers(block(record.result, "choosing") or record.result).get(f"{measure}_before")
    points = [(line["step"], line[measure]) for line in record.metrics if measure in line]
    return points if before is None else [(0, before), *points]


def _speed(record: RunRecord) -> list[Point]:
    """Returns tokens a second over stretches of steps, since single steps differ by more than runs do."""
    timed = [line for line in record.metrics if "tokens" in line and line.get("seconds", 0) > 0]
    return [
        (lines[-1]["step"], sum(line["tokens"] for line in lines) / sum(line["seconds"] for line in lines))
        for lines in stretches(timed, SPEED_POINTS)
    ]


def _memory(record: RunRecord) -> list[Point]:
    """Returns GiB. Where a point stands for several steps it is their largest, which a mean would hide."""
    parts = stretches(_series(record, "peak_memory"), MOST_POINTS)
    return [(part[-1][0], max(size for _, size in part) / 2**30) for part in parts]


def _plots(records: Sequence[RunRecord], same_rows: list[list[int]]) -> Iterator[Plot | None]:
    def of(measure: str) -> dict[int, list[Point]]:
        return {run: _series(record, measure) for run, record in enumerate(records)}

    def apart(title: str, measure: str) -> Iterator[Plot | None]:
        """Yields a plot for each group of runs that have the same held-out rows."""
        series = of(measure)
        drawn = [group for group in same_rows if any(series[run] for run in group)]
        for number, group in enumerate(drawn):
            yield plot(f"{title}, on other rows" if number else title, {run: series[run] for run in group})

    for measure, title in MEASURES.items():
        if measure.startswith("eval_"):
            yield from apart(title, measure)
        else:
            yield plot(title, of(measure))
    prefix = metric_of("")  # Only a score that decides `eval.best` is measured during training.
    keys = dict.fromkeys(key for record in records for line in record.metrics for key in line)
    for key in keys:
        if key.startswith(prefix):
            yield from apart(key.removeprefix(prefix), key)
    yield plot("Tokens a second", dict(enumerate(map(_speed, records))), from_zero=True)
    percents = {run: [(step, 100 * share) for step, share in points] for run, points in of("mfu").items()}
    yield plot("Share of the matmul rate (MFU), %", percents, from_zero=True)
    yield plot("Peak memory, GiB", dict(enumerate(map(_memory, records))), from_zero=True)
    yield plot("Learning rate", of("learning_rate"), from_zero=True)


def _as_texts(values: Mapping[str, Any]) -> dict[str, str]:
    stated = {key: value for key, value in flattened(values).items() if value is not None}
    return {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in stated.items()}


def _differences(records: Sequence[RunRecord]) -> dict[str, list[str]]:
    """Returns the settings in which runs differ: the recipe's, then what the trainer found or chose."""
    settings = []
    for record in records:
        found = {key: value for key, value in record.description.items() if key not in NOT_SETTINGS}
        settings.append(_as_texts(record.description.recipe) | _as_texts(found))
    keys = dict.fromkeys(key for each in settings for key in each)
    rows = {key: [each.get(key, UNKNOWN) for each in settings] for key in keys}
    # A run that ended before it had described itself differs in nothing that we know of.
    known = [run for run, record in enumerate(records) if record.description]
    return {key: row for key, row in rows.items() if len({row[run] for run in known}) > 1}


def _interruptions(record: RunRecord) -> Iterator[dict[str, str]]:
    for start, following in zip(record.starts, [*record.starts[1:], None], strict=False):
        if start.exit_code == 0 or (not following and record.alive):
            continue
        ended, what = start.began + start.seconds, ENDS.get(start.exit_code, "failed")
        if not following and (ending := of_attempt(record.ending, start.attempt)):
            what = what if ending.message is None else ending.message
        yield {
            "When (UTC)": datetime.fromtimestamp(ended, UTC).strftime("%Y-%m-%d %H:%M:%S"),
            "What": what,
            "Had run for": duration(start.seconds),
            "Paused for": duration(max(0, following.began - ended)) if following else UNKNOWN,
            "Resumed after step": str(following.step) if following else UNKNOWN,
        }


def _samples(records: Mapping[int, RunRecord]) -> dict[tuple[str, str], dict[int, dict[str, Any]]]:
    """Returns each run's answers, by prompt and reference."""
    grouped: dict[tuple[str, str], dict[int, dict[str, Any]]] = {}
    for run, record in records.items():
        samples = record.result.get("samples") if record.result else None
        for sample in samples if isinstance(samples, list) else ():
            if isinstance(sample, dict) and {"prompt", "before", "after"} <= sample.keys():
                question = str(sample["prompt"]), str(sample.get("reference", ""))
                grouped.setdefault(question, {})[run] = sample
    return grouped
