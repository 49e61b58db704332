"""Works out where a run stands, from its workload, its pods and its folder together."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stacks.workloads.workload import Workload
from trainer.runs.folder import METRICS_JSONL
from trainer.runs.progress_line import parse_last
from trainer.runs.ranking import is_flattered
from trainer.runs.record import Figure, RunRecord
from trainer.runs.verdict import Verdict
from trainer.spec.stored import mistyped_keys
from tunestack.runs.handle import RunHandle
from tunestack.runs.same_rows import Rows, rows_of

if TYPE_CHECKING:
    from tunestack.runs.live import LiveWorkload

RECENT_STEPS = 20
STALE_SECONDS, STALE_STEPS = 60, 3  # After both have passed without a step, the time left is unknown.
DAMAGED = "damaged"


@dataclass
class RunStatus:
    """A run's row in `tunestack status`. None stands for unknown."""

    run: str
    state: str
    note: str = ""
    """Why it waits or why it ended: our words, and on further lines the cluster's own."""
    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    usd: float | None = None
    restarts: int | None = None
    swept: dict[str, Any] = field(default_factory=dict)
    """Its values of the experiment's swept keys."""
    held_out: dict[str, Figure] = field(default_factory=dict)
    """Its `loss`, its `reward` and its scores on the held-out rows."""
    measured_on: Rows = field(default_factory=dict)
    """Hashes of the rows that gave those figures. Two runs' figures compare only if these are equal."""
    verdict: Verdict | None = None
    """Whether a finished run is better than its start."""
    flattered: bool = False
    """Whether the rows that give those figures also chose its step or its rank, or were trained on."""
    best_step: int | None = None
    stopped_early: bool = False
    rank: int | None = None
    """Among the finished runs of its sweep, from 1."""
    ranked_by: str | None = None
    lead_within_noise: bool | None = None
    """For the best run of a sweep: whether chance could explain its lead over the second."""


def status(found: RunHandle, whole: bool = False) -> RunStatus:
    """Empties a damaged run's record, so that nothing rests on it. `whole` checks all of its metrics."""
    swept = found.run.swept if found.run else {}
    if problems := found.record.damage(mistyped_keys, whole):
        found.record = RunRecord(None)
        return RunStatus(found.id, DAMAGED, "\n".join(map(str, problems)), swept=swept)
    record, live = found.record, found.live
    now = RunStatus(found.id, *found.state(), usd=_usd(found), swept=swept, held_out=record.figures())
    now.measured_on, now.verdict = rows_of(record, now.held_out), Verdict.of(record.judged)
    if result := record.result:
        now.best_step, now.stopped_early = result.best_step, result.stopped_early
        now.flattered, now.note = is_flattered(result), now.note or result.note
    if record.starts:
        now.restarts = len(record.starts) - 1
    elif live:
        now.restarts = live.restarts
    if recent := record.recent_metrics[-RECENT_STEPS:]:
        now.step, now.loss = int(recent[-1]["step"]), recent[-1].get("loss")
        now.steps = record.total_steps
        if now.steps and (seconds := [line["seconds"] for line in recent if "seconds" in line]):
            steps = sum(line.get("answered", 1) for line in recent if "seconds" in line)
            now.seconds_left = max(0, now.steps - now.step) * sum(seconds) / (steps or 1)
            age = found.files.age(METRICS_JSONL) if found.files and now.state == "running" else None
            if age and age > _step_timeout(max(seconds)):
                _stalled(now, age)
    elif live and found.out_of_reach:
        _progress_from_log(live, now)
        if now.state == "finished" and now.step != now.steps:  # It stopped early, at a step without a line.
            now.step = now.steps = None
    if now.state != "running":
        now.seconds_left = None
    elif now.seconds_left and live and live.options:
        used = sum(start.seconds for start in record.starts if start.attempt == live.options.attempt)
        if used + now.seconds_left > live.options.max_hours * 3600:
            now.note = f"at this speed, compute.max_hours ({live.options.max_hours:g}) will end it unfinished"
    return now


def needs_folder(found: RunHandle) -> bool:
    """Tells whether the run's folder says more than its pods do. A finished run's results are only there."""
    if not found.live or found.live.succeeded:
        return True
    if any(pod.leads and pod.status["phase"] == "Running" for pod in found.live.pods):
        return False
    _progress_from_log(found.live, seen := RunStatus(found.id, ""))
    return seen.step is None  # Or else a pod that has ended shows how far it got.


def _step_timeout(step_seconds: float) -> float:
    return STALE_SECONDS + STALE_STEPS * step_seconds


def _stalled(now: RunStatus, seconds: float) -> None:
    now.seconds_left = None
    if now.state == "running":
        now.note = f"no step for over {seconds // 60:.0f} min: it is loading, evaluating, saving or stuck"


def _usd(found: RunHandle) -> float | None:
    """Returns the cost of whole nodes while the launcher ran. A start that has no price gets today's."""
    usd, starts = 0.0, found.record.starts
    for start in starts:
        price = _usd_per_hour_now(found) if start.usd_per_hour is None else start.usd_per_hour
        if price is None:
            return None
        usd += start.held_seconds / 3600 * price
    return round(usd, 4) if starts else None


def _usd_per_hour_now(found: RunHandle) -> float | None:
    """Returns the price of the run's nodes on the pool that the experiment names now."""
    if not ((target := found.site.target) and found.siblings):
        return None
    workload = Workload(target, found.siblings[0])
    if workload.pool not in target.environment.pools or (price := workload.node.usd_per_hour) is None:
        return None
    nodes = found.live.options.nodes if found.live and found.live.options else workload.compute.nodes
    return nodes * price


def _progress_from_log(live: LiveWorkload, now: RunStatus) -> None:
    from tunestack.runs.live import output

    for pod in reversed(live.pods):
        tail = b"".join(output(live.cluster, pod, "node", tail_lines=200)) if pod.leads else b""
        if progress := parse_last(tail):
            now.step, now.steps, now.loss, now.seconds_left = progress
            timeout = _step_timeout(now.seconds_left / max(1, now.steps - now.step))
            recent = output(live.cluster, pod, "node", tail_lines=200, since_seconds=round(timeout))
            if now.loss is not None and not parse_last(b"".join(recent)):  # Answers come in long batches.
                _stalled(now, timeout)
            return
