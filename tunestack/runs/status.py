"""Works out where a run stands, from its workload, its pods and its folder together."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stacks.workloads.workload import Workload, release_name_of
from trainer.errors import EXIT_FAILED
from trainer.runs.folder import METRICS_JSONL, ended_record, ends_attempt
from trainer.runs.progress_line import parse_last
from trainer.runs.ranking import is_flattered
from trainer.runs.verdict import Verdict
from tunestack.runs.damage import damage
from tunestack.runs.find import RunHandle
from tunestack.runs.held_out import Figure, best_step, figures, note_on_result
from tunestack.runs.record import Record, numbers
from tunestack.runs.same_rows import Rows, rows_of

if TYPE_CHECKING:
    from tunestack.runs.live import LiveWorkload

RECENT_STEPS = 20
STALE_SECONDS, STALE_STEPS = 60, 3  # After both have passed without a step, the time left is unknown.
# By the reason in ended.json. `down` writes "finished" for a run whose folder isn't in the bucket.
ENDINGS = {"stopped": "stopped", "time": "out of time", "finished": "finished", "gone": "ended"}
DAMAGED = "damaged"
AGAIN = "raise compute.attempt to start it again"


@dataclass
class Status:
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


def status(found: RunHandle, whole: bool = False) -> Status:
    """Empties a damaged run's record, so that nothing rests on it. `whole` checks all of its metrics."""
    swept = found.run.swept if found.run else {}
    if problems := damage(found.record, whole):
        found.record = Record(None)
        return Status(found.id, DAMAGED, "\n".join(map(str, problems)), swept=swept)
    record, live = found.record, found.live
    now = Status(found.id, *state(found), usd=_usd(found), swept=swept)
    now.held_out, now.best_step = figures(record), best_step(record)
    now.measured_on, now.verdict = rows_of(record, now.held_out), Verdict.of(record.judged)
    now.stopped_early = bool((record.result or {}).get("stopped_early"))
    now.flattered = is_flattered(record.result or {})
    now.note = now.note or note_on_result(record)
    if record.starts:
        now.restarts = len(record.starts) - 1
    elif live:
        now.restarts = live.restarts
    if recent := record.recent_metrics[-RECENT_STEPS:]:
        now.step, now.loss = int(recent[-1]["step"]), recent[-1].get("loss")
        now.steps = int((numbers(record.description) | numbers(record.result)).get("steps", 0)) or None
        if now.steps and (seconds := [line["seconds"] for line in recent if "seconds" in line]):
            now.seconds_left = max(0, now.steps - now.step) * sum(seconds) / len(seconds)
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
    return bool(found.live and found.live.succeeded) or pods_are_silent(found)


def pods_are_silent(found: RunHandle) -> bool:
    """Tells whether no pod is running the run, and none that has ended shows how far it got."""
    if not found.live:
        return True
    if any(pod.leads and pod.status["phase"] == "Running" for pod in found.live.pods):
        return False
    _progress_from_log(found.live, seen := Status(found.id, ""))
    return seen.step is None


def _step_timeout(step_seconds: float) -> float:
    return STALE_SECONDS + STALE_STEPS * step_seconds


def _stalled(now: Status, seconds: float) -> None:
    now.seconds_left = None
    if now.state == "running":
        now.note = f"no step for over {seconds // 60:.0f} min: it is loading, evaluating, saving or stuck"


def attempt(found: RunHandle) -> int:
    """Returns the attempt that is deployed, or else that would be."""
    if found.live and found.live.options:
        return found.live.options.attempt
    if found.run and found.place.target:
        return found.run.experiment.compute.attempt
    attempts = [start.attempt for start in found.record.starts]
    attempts.append(int(found.place.notes.get(release_name_of(found.id), 1)))
    return max([*attempts, int(numbers(found.record.ended).get("attempt", 1))])


def state(found: RunHandle) -> tuple[str, str]:
    """Returns the run's state, and a note on it."""
    record, live, target = found.record, found.live, found.place.target
    if record.result is not None or (live and live.succeeded):
        return "finished", ""
    ended = ends_attempt(record.ended, attempt(found))
    if live and live.active:
        from tunestack.runs.waiting import why_waiting

        if ended:
            return "stopping", str(ended.get("message", ""))
        return ("waiting", why) if (why := why_waiting(live)) else ("running", "")
    if ended := ended or (None if live else _ended_by_supervisor(found)):
        name = ENDINGS.get(str(ended.get("reason")), "failed")
        again = f"; {AGAIN}" if target else ""
        return name, "" if name == "finished" else f"{ended.get('message', name)}{again}"
    if live:
        return "failed", f"{live.halted}; {AGAIN}" if live.halted else _failure(live)
    return _noted(found) or _without_workload(found)


def _ended_by_supervisor(found: RunHandle) -> dict[str, Any] | None:
    """Returns an ended.json made from the supervisor's records, or from the copy that `down` made."""
    cluster, number = found.place.cluster, attempt(found)
    if cluster:
        for release, used in cluster.usages().items():
            ours = used.reason and used.run == found.id
            if ours and number == max(used.attempt, cluster.deployed_attempt(release)):
                return ended_record(number, used.reason, used.message)
    copy = json.loads(found.place.notes.get(f"{release_name_of(found.id)}.ended", "{}"))
    return ends_attempt(copy, number)


def _without_workload(found: RunHandle) -> tuple[str, str]:
    record, place = found.record, found.place
    asked = bool(place.target and place.ask_cluster)
    if not (record.starts or record.description):
        return "not deployed" if asked else "not started", ""
    if record.alive and not asked:
        return "running", ""
    if not place.target and record.starts and record.starts[-1].exit_code == EXIT_FAILED:
        return "failed", "`tunestack logs` shows why"
    if not found.run:
        return "interrupted", ""
    by_hand = f"; if its workload was deleted by hand, {AGAIN}" if place.cluster else ""
    return "interrupted", f"`tunestack {'up' if place.target else 'run'}` resumes it{by_hand}"


def _failure(live: LiveWorkload) -> str:
    """Explains a failed workload. Its condition says that a pod failed, and only the pod says why."""
    lines = [f"its {live.kind} failed; {AGAIN}", live.conditions["Failed"].get("message", "")]
    for pod in reversed(live.pods):
        if pod.status.get("reason"):
            return "\n".join([*lines, f"{pod.status['reason']}: {pod.status.get('message', '')}"])
        for container in pod.containers:
            end = container["state"].get("terminated") or container.get("lastState", {}).get("terminated", {})
            if end.get("reason") == "OOMKilled":
                return "\n".join([*lines, "A pod ran out of host memory."])
            if errors := re.findall(r"^error: .*", end.get("message", ""), re.MULTILINE):
                return "\n".join([*lines, *errors])
    return "\n".join(lines)


def _noted(found: RunHandle) -> tuple[str, str] | None:
    """Returns the state that `stop` or `down` recorded on an existing cluster, in place of ended.json."""
    notes, number = found.place.notes, str(attempt(found))
    release = release_name_of(found.id)
    if notes.get(f"{release}.stopped") == number:
        return "stopped", AGAIN
    if notes.get(release) == number:
        return "ended", "it was over when the environment was taken down; its folder says how"
    return None


def _usd(found: RunHandle) -> float | None:
    """Returns the cost of whole nodes while the launcher ran, on the pool that the experiment names now."""
    target, starts = found.place.target, found.record.starts
    if not (target and starts and found.siblings):
        return None
    workload = Workload(target, found.siblings[0])
    if workload.pool not in target.environment.pools or (price := workload.node.usd_per_hour) is None:
        return None
    nodes = found.live.options.nodes if found.live and found.live.options else workload.compute.nodes
    return round(sum(start.seconds for start in starts) / 3600 * nodes * price, 4)


def _progress_from_log(live: LiveWorkload, now: Status) -> None:
    from tunestack.runs.live import output

    for pod in reversed(live.pods):
        tail = b"".join(output(live.cluster, pod, "node", tail_lines=200)) if pod.leads else b""
        if progress := parse_last(tail):
            now.step, now.steps, now.loss, now.seconds_left = progress
            timeout = _step_timeout(now.seconds_left / max(1, now.steps - now.step))
            recent = output(live.cluster, pod, "node", tail_lines=200, since_seconds=round(timeout))
            if not parse_last(b"".join(recent)):
                _stalled(now, timeout)
            return
