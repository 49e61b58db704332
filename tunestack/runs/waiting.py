"""Explains why a run isn't training yet, or has failed, from what the cluster's controllers have said."""

import re
import time
from collections.abc import Callable, Sequence

from stacks.cloud.kubernetes_api import NODES
from stacks.workloads.workload import Manifest
from trainer.supervisor import objects
from trainer.supervisor.objects import awaited
from tunestack.runs.live import LivePod, LiveWorkload, events
from tunestack.runs.state import AGAIN, WorkloadObservation

# What is said, as `REASON: MESSAGE`, and what that means. The first row that matches anything wins.
CAUSES = {
    r"FailedScaleUp: (?=.*quota).*(SSD|DISKS|HDB)_": "quota: the project has too little for this pool's "
    "disks; raise it under IAM & Admin > Quotas, or lower the pool's disk_gb",
    r"FailedScaleUp: .*quota": "quota: the project has too little for this pool's machines or their disks; "
    "`tunestack doctor` says which, and IAM & Admin > Quotas raises it",
    r"FailedScaleUp: .*(out of resources|exhausted|stockout)": "no capacity: Google has none of these "
    "machines free now, and GKE keeps trying; wait, or choose other zones or another capacity",
    r"FailedScaleUp|backoff after failed scale-up": "no capacity: GKE failed to add a node, and will try "
    "again; if that goes on, check the project's quota",
    r"exceeded quota|failed quota": "quota: the namespace's ResourceQuota has no room for its pods; "
    "wait for other runs, or raise it",
    r"FailedCreate|CreationFailed|ValidationError": "the cluster refuses its pods; see to what it names",
    r"insufficient (unused )?quota": "quota: Kueue holds it until the pool has room; wait for other runs, "
    "or raise the pool's max_nodes",
    r"^Requeued": "it got no nodes in time, so Kueue has put it back in the queue, and tries again",
    r"^Queued": "Kueue holds it until it has its nodes",
    r"^Suspended": "it is suspended, and no queue holds it; check that Kueue is running, or resume it",
    r"ErrImagePull|ImagePullBackOff|InvalidImageName": "image: it can't be pulled; check its name, and that "
    "the nodes may read its registry",
    r"FailedMount: .*not found in the list of registered CSI drivers": "its node is new, and a volume's "
    "driver is still starting; if that lasts for minutes, check that the cluster has the driver",
    r'(FailedMount|ConfigError): .*(volume "secrets"|secret "|in Secret )': "secret: one has no value, or "
    "can't be read; run `tunestack secret set NAME --env {env}`",
    r"FailedMount|persistentvolumeclaim": "storage: a volume can't be mounted; check that the bucket or "
    "claim exists, and that the pod may use it",
    r"max node group size reached": "no capacity: the pool is at its max_nodes; wait for other runs, "
    "or raise it",
    r"TriggeredScaleUp": "a node is being added, which takes some minutes",
    r"Unschedulable": "no capacity: no node of the pool has room for it; wait for other runs, or add nodes",
    r"^FailedScheduling|^NotTriggerScaleUp": "no capacity: its pods found no node, and it will try again",
    r"CrashLoopBackOff": "it failed, and will be started again; `tunestack logs` shows why",
    r"^Pulling": "its image is being pulled",
}
_OF_THE_SCHEDULER = re.compile("Schedul|ScaleUp")


def observe_workload(live: LiveWorkload) -> WorkloadObservation:
    """Takes one that hasn't succeeded."""
    if live.active:
        return WorkloadObservation("active", why_waiting(live))
    return WorkloadObservation("failed", f"{live.halted}; {AGAIN}" if live.halted else _failure(live))


def why_waiting(live: LiveWorkload) -> str | None:
    """Returns why the run is waiting, or None if all of its pods are running."""
    current = [pod for pod in live.pods if not pod.over]
    held = [pod for pod in current if _held(pod)]
    if why := _for_parent(live) or _lost_node(live, current) or _given_back(live) or _deadlock(live):
        return why
    env = live.cluster.target.name
    if objects.suspended(live.workload):
        said = _of_the_queue(live)
        if said[0].startswith("Requeued") and (shortage := _explained(_shortage(live), env)):
            return shortage
        return _explained(said, env)  # `CAUSES` has a row for all that the queue says.
    if held:
        return why_pods_wait(held, events(live.cluster), lambda: _shortage(live), env)
    if current and len(current) >= _pods_needed(live):
        return None
    if any(pod.status["phase"] == "Succeeded" for pod in live.pods):
        return None
    said = _of_controllers(live)
    return _explained(said, env) or "\n".join(["its controller has yet to make its pods", *said[:1]])


def why_pods_wait(
    held: Sequence[LivePod], happened: Sequence[Manifest], shortage: Callable[[], list[str]], env: str
) -> str:
    """Explains pods that haven't started, by their events. `shortage` says why earlier ones got no node."""
    said = [text for pod in held for text in _of_pod(pod, happened)]
    unplaced = not all(objects.node_of(pod.manifest) for pod in held)
    if unplaced and not any("ScaleUp" in text for text in said):  # The autoscaler has yet to see new pods.
        said += [text for text in shortage() if "ScaleUp" in text]
    return _explained(said, env) or "\n".join(["its pods are starting", *said[:1]])


def _explained(said: Sequence[str], env: str) -> str | None:
    for pattern, words in CAUSES.items():
        for text in said:
            if re.search(pattern, text, re.IGNORECASE | re.DOTALL):
                return f"{words.format(env=env)}\n{text}"
    return None


def _shortage(live: LiveWorkload) -> list[str]:
    """Returns why the run's earlier pods got no node: by their events, or else as the supervisor noted it."""
    noted = live.usage.shortage if live.usage else ""
    return list(filter(None, [objects.why_no_node(live.name, events(live.cluster)) or noted]))


def _for_parent(live: LiveWorkload) -> str | None:
    if not (parents := awaited(live.workload)):
        return None
    states = live.cluster.workloads()
    active = [parent.run for parent in parents if states.get(parent.release) == "active"]
    name, *others = dict.fromkeys(parent.run.partition("/")[0] for parent in parents)
    if not active:
        return f"parent: {name} is no longer active; the supervisor will start this run, or say why it can't"
    if len(parents) == 1 or others:
        finished = f"{', '.join(active)} {'have' if active[1:] else 'has'} finished"
        return f"parent: it starts when {finished}, and holds no node until then"
    left = f"{len(active)} of its {len(parents)} runs"
    return f"parent: it starts from the best run of {name}, and waits for {left}\n{', '.join(active)}"


def _lost_node(live: LiveWorkload, pods: Sequence[LivePod]) -> str | None:
    """Explains a lost node. Only the Node tells of a pod that hadn't started, and we may not see it."""
    placed = [pod.manifest for pod in pods if objects.node_of(pod.manifest)]
    nodes = live.cluster.listed(NODES, "", needed=False, namespace="") if any(map(_held, pods)) else []
    silent = {
        node["metadata"]["name"]
        for node in nodes
        if objects.conditions(node, "Unknown").get("Ready", {}).get("reason") == "NodeStatusUnknown"
    }
    for pod in placed:
        if objects.lost_since(pod, time.time()) or objects.node_of(pod) in silent:
            then = (
                "the supervisor will give its pod up, and the run will resume from its last checkpoint"
                if live.cluster.target.environment.supervisor.enabled
                else "if it is gone for good, `kubectl delete node` lets the run resume"
            )
            return f"a node is lost: {objects.node_of(pod)} doesn't answer; {then}\n{pod['metadata']['name']}"
    return None


def _given_back(live: LiveWorkload) -> str | None:
    if not (live.usage and live.usage.retry_at):
        return None
    minutes = max(1, (live.usage.retry_at - time.time()) / 60)
    if live.usage.is_displaced:
        return f"it has saved, and given its nodes to a server's replica; it tries again in {minutes:.0f} min"
    words = f"it got only some of its nodes, and gave them back; it tries again in {minutes:.0f} min"
    return "\n".join(filter(None, [words, _explained(_shortage(live), live.cluster.target.name)]))


def _deadlock(live: LiveWorkload) -> str | None:
    """Explains that several runs each hold a part of a pool and wait for more, while no node is added."""
    own = [pod.manifest for pod in live.pods if not pod.over]
    if not _partly_placed(own):
        return None
    waiting = next(pod for pod in own if not objects.node_of(pod))
    runs: dict[str, list[Manifest]] = {}
    for pod in live.cluster.listed(objects.PODS, objects.RUN_LABEL):
        if pod["spec"].get("nodeSelector") == waiting["spec"].get("nodeSelector") and not objects.over(pod):
            runs.setdefault(pod["metadata"]["labels"][objects.RUN_LABEL], []).append(pod)
    holders = {name: pods for name, pods in runs.items() if any(map(objects.node_of, pods))}
    said = _of_pod(LivePod(waiting), events(live.cluster))
    adding = next((text for text in said if "ScaleUp" in text), "").startswith("TriggeredScaleUp")
    if len(holders) < 2 or adding or not all(map(_partly_placed, holders.values())):
        return None
    environment = live.cluster.target.environment
    then = "the supervisor will have one give way" if environment.supervisor.enabled else "`stop` one"
    fix = "check the pool's max_nodes" if "kueue" in environment.operators else "add kueue to operators"
    others = ", ".join(name for name in holders if name != live.name)
    return f"deadlock: it and {others} each hold nodes and wait for more; {then}. To prevent this, {fix}"


def _partly_placed(pods: Sequence[Manifest]) -> bool:
    unschedulable = any("PodScheduled" in objects.conditions(pod, "False") for pod in pods)
    return unschedulable and any(map(objects.node_of, pods))


def _held(pod: LivePod) -> bool:
    return pod.status["phase"] == "Pending" or any("waiting" in c["state"] for c in pod.containers)


def _pods_needed(live: LiveWorkload) -> int:
    return live.options.nodes + live.options.mpi if live.options else 1


def _said(fact: Manifest) -> str:
    return ": ".join(fact[key] for key in ("reason", "message") if fact.get(key))


def _of_pod(pod: LivePod, happened: Sequence[Manifest]) -> list[str]:
    """Returns what is said of the pod's present stage. Events stay for an hour after their cause is gone."""
    own = [e for e in reversed(happened) if e["involvedObject"].get("uid") == pod.manifest["metadata"]["uid"]]
    if not pod.manifest["spec"].get("nodeName"):
        unmet = [c for c in pod.status.get("conditions", []) if c["status"] == "False"]
        return [*map(_said, own), *map(_said, unmet)]
    latest = [event for event in own if not _OF_THE_SCHEDULER.search(event.get("reason", ""))][:1]
    waiting = [c["state"]["waiting"] for c in pod.containers if "waiting" in c["state"]]
    return [*map(_said, waiting), *map(_said, latest)]


def _of_controllers(live: LiveWorkload) -> list[str]:
    """Returns the warnings about the workload and its Jobs, whose names begin with the workload's."""
    since = live.workload["metadata"]["creationTimestamp"]
    return [
        _said(event)
        for event in reversed(events(live.cluster))
        if event.get("type") == "Warning"
        and event["involvedObject"]["kind"] != "Pod"
        and event["involvedObject"]["name"].startswith(live.name)
        and (event.get("lastTimestamp") or event.get("eventTime") or since) >= since
    ]


def _of_the_queue(live: LiveWorkload) -> list[str]:
    if queued := live.cluster.queued(live.workload):
        status = queued.get("status", {})
        if objects.conditions(queued, "False").get("Requeued", {}).get("reason") == "PodsReadyTimeout":
            return ["Requeued: PodsReadyTimeout"]
        unmet = [
            c for c in status.get("conditions", []) if (c["type"], c["status"]) == ("QuotaReserved", "False")
        ]
        unmet += [check for check in status.get("admissionChecks", []) if check["state"] != "Ready"]
        return [f"Queued: {fact['message']}" for fact in unmet if fact.get("message")] or ["Queued"]
    return ["Suspended"]


def _failure(live: LiveWorkload) -> str:
    """Explains a failed workload. Its condition says that a pod failed, and only the pod says why."""
    lines = [
        f"its {live.kind} failed; {AGAIN}",
        objects.conditions(live.workload)["Failed"].get("message", ""),
    ]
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
