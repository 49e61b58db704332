"""Counts how long a run has held nodes, and enforces the limits that bound its cost."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Literal

from trainer.runs.ending import Ending, Reason
from trainer.supervisor import objects
from trainer.supervisor.objects import Manifest

START_SECONDS = 20 * 60  # in which pods have nodes and none of them starts; then the run ends
PEER_SECONDS = 10 * 60  # in which some pods have nodes and others have none; then the nodes are given back
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 10 * 60, 4 * 3600  # doubling in between
LAUNCHER_SECONDS = 10 * 60  # past max_hours, in which the launcher should have ended the run itself
INTERVAL_SECONDS = 60
REACTION_SECONDS = INTERVAL_SECONDS + 120  # with the pods' grace period


def allowance_hours(nodes: int, max_hours: float) -> float:
    """Returns the hours that a run may hold nodes beyond `max_hours`, to start and to wait for peers."""
    return max(0.5 if nodes == 1 else 1, max_hours / 12)


@dataclass
class Usage:
    """The supervisor's stored record of one workload: the node time that it has used, and how it ended."""

    uid: str
    run: str
    attempt: int
    checked: float = 0
    node_seconds: float = 0
    waiting_node_seconds: float = 0
    """The part of `node_seconds` in which a peer had no node."""
    running_seconds: float = 0
    waiting_seconds: float = 0
    """Since the run last had all of its nodes, or none."""
    stuck_seconds: float = 0
    """Since a pod last started, less the time without nodes."""
    started_pods: int = 0
    refused: bool = False
    """Whether a kubelet had failed to start one of its pods, when they last had nodes."""
    retries: int = 0
    retry_at: float | None = None
    """Set while its nodes are given back."""
    is_displaced: bool = False
    """Whether that is for a server's replica, and not for lack of its own peers."""
    gave_way_to: str = ""
    """The uid of the last such replica."""
    active_parents: dict[str, float] = field(default_factory=dict)
    """The runs that a child still waits for, each with when it was last seen active."""
    worse_parents: list[str] = field(default_factory=list)
    """Those that were seen to finish worse than their start. It outlasts their pods."""
    shortage: str = ""
    """Why it last got no node, until it has them all. It outlasts the pods and their events."""
    worker_crashes: int = 0
    launcher_crashes: int = 0
    counted_pods: list[str] = field(default_factory=list)
    """The uids of an MPIJob's pods whose crashes are counted already."""
    reason: Reason | Literal[""] = ""
    """Set, with the message, once the supervisor has ended it."""
    message: str = ""

    @property
    def ending(self) -> Ending | None:
        return Ending(self.attempt, self.reason, self.message) if self.reason else None

    def count(self, workload: Manifest, pods: Sequence[Manifest], now: float) -> None:
        """Adds the time since the last check, and ends the run if it is past a limit."""
        annotations = workload["metadata"]["annotations"]
        nodes, max_hours = int(annotations[objects.NODES]), float(annotations[objects.MAX_HOURS])
        pods = [p for p in pods if p["status"]["phase"] != "Failed" and not objects.lost_since(p, now)]
        placed = [pod for pod in pods if objects.node_of(pod) and not objects.over(pod)]
        seconds = {id(pod): max(0, now - max(self.checked, objects.scheduled_at(pod))) for pod in placed}
        held = [seconds[id(pod)] for pod in placed if _trains(pod)]
        current = [pod for pod in pods if not objects.terminating(pod)]
        with_nodes = sum(_trains(pod) for pod in current if objects.node_of(pod))
        peer_missing = bool(with_nodes) and (with_nodes < nodes or not all(map(objects.node_of, current)))
        stuck = [pod for pod in placed if not objects.started(pod)]
        started = len(placed) - len(stuck)

        self.node_seconds += sum(held)
        if peer_missing and held:
            # Passes may have been missed, in which the run had all of its nodes.
            unplaced = [pod["metadata"]["creationTimestamp"] for pod in current if not objects.node_of(pod)]
            longest = max(0, now - objects.timestamp(min(unplaced))) if unplaced else INTERVAL_SECONDS
            self.waiting_node_seconds += sum(min(each, longest) for each in held)
            self.waiting_seconds += min(max(held), longest)
        else:
            self.waiting_seconds = 0
        if held and not peer_missing and not stuck:
            self.running_seconds += min(held)
            self.retries, self.shortage = 0, ""
        # A pull that was cut short may have been only slow. One that was refused counts on the next node too.
        if started > self.started_pods or (not stuck and (started or not self.refused)):
            self.stuck_seconds = 0
        self.stuck_seconds += max((seconds[id(pod)] for pod in stuck), default=0)
        self.checked, self.started_pods = now, started
        if placed:
            self.refused = any(map(objects.refused_start, stuck))

        allowance = allowance_hours(nodes, max_hours)
        if stuck and self.stuck_seconds >= START_SECONDS:
            minutes = self.stuck_seconds / 60
            usual = "most often a volume can't be mounted, or an image is slow to pull"
            why = objects.refused_start(stuck[0]) or usual
            self.end("failed", f"its pods had nodes for {minutes:.0f} minutes and couldn't start: {why}")
        elif peer_missing and self.waiting_node_seconds >= nodes * (allowance * 3600 - START_SECONDS):
            self.end("failed", f"it used up its allowance of {allowance:.3g} h waiting for all {nodes} nodes")
        elif self.running_seconds >= max_hours * 3600 + LAUNCHER_SECONDS:
            self.end("time", f"the {max_hours:g} hours of compute.max_hours are used up")
        elif self.node_seconds >= nodes * ((max_hours + allowance) * 3600 - REACTION_SECONDS):
            message = f"compute.max_hours and the allowance of {allowance:.3g} h for starts are used up"
            self.end("time", message)

    def end(self, reason: Reason, message: str) -> None:
        self.reason, self.message = reason, message[:600]

    def give_back(self, now: float) -> None:
        self.retry_at = now + min(FIRST_RETRY_SECONDS * 2**self.retries, LONGEST_RETRY_SECONDS)
        self.retries, self.waiting_seconds = self.retries + 1, 0

    def give_way(self, replica: str, now: float) -> None:
        self.retry_at, self.is_displaced, self.gave_way_to = now + FIRST_RETRY_SECONDS, True, replica


def _trains(pod: Manifest) -> bool:
    return objects.ROLE_LABEL not in pod["metadata"]["labels"]


def decode(data: Mapping[str, str]) -> dict[str, Usage]:
    """Reads the records, by release, from the supervisor's ConfigMap. Unknown fields are dropped."""
    known = {each.name for each in fields(Usage)}
    records = json.loads(data.get("usage", "{}"))
    return {name: Usage(**{k: v for k, v in each.items() if k in known}) for name, each in records.items()}


def encode(usages: Mapping[str, Usage]) -> dict[str, str]:
    return {"usage": json.dumps({name: asdict(usage) for name, usage in usages.items()})}
