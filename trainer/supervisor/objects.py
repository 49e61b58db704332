"""Names and reads the objects of runs and servers, for manifests, commands and the supervisor alike."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

Manifest = dict[str, Any]
Resource = tuple[str, str, str]  # group, version, plural
Phase = Literal["active", "finished", "failed"]  # of a workload

PODS = ("", "v1", "pods")
EVENTS = ("", "v1", "events")
CONFIG_MAPS = ("", "v1", "configmaps")
DEPLOYMENTS, REPLICA_SETS = ("apps", "v1", "deployments"), ("apps", "v1", "replicasets")
KUEUE_WORKLOADS = ("kueue.x-k8s.io", "v1beta2", "workloads")
WORKLOADS: dict[str | None, Resource] = {  # by operator
    None: ("batch", "v1", "jobs"),
    "jobset": ("jobset.x-k8s.io", "v1alpha2", "jobsets"),
    "mpi": ("kubeflow.org", "v2beta1", "mpijobs"),
    "kubeflow-trainer": ("trainer.kubeflow.org", "v1alpha1", "trainjobs"),
}
SUCCEEDED = {"Complete", "Completed", "Succeeded"}  # Each operator has its own word.

RUN_LABEL = "tunestack.dev/run"
ROLE_LABEL = "tunestack.dev/role"  # on each of our pods that takes no node of a pool
KUEUE_OWNER_LABEL = "kueue.x-k8s.io/job-uid"
KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# A workload's annotations. Those of the first release have only the run's id.
RUN_ID = "tunestack.dev/run-id"
REVISION = "tunestack.dev/revision"  # SETTINGS-ATTEMPT
NODES = "tunestack.dev/nodes"
MAX_HOURS = "tunestack.dev/max-hours"
MAX_RESTARTS = "tunestack.dev/max-restarts"  # of an MPIJob
WAITS_FOR = "tunestack.dev/waits-for"  # JSON: a child's parent runs, until it is released
ACCEPTS_WORSE = "tunestack.dev/accepts-worse"  # a child's `accept_worse`
QUEUE = "tunestack.dev/queue"  # the queue in Kueue that a child joins when it is released
ENDED_WORSE = "verdict: worse"  # a finished pod's termination message

SERVER_LABEL = "tunestack.dev/server"
SERVED_AS = "tunestack.dev/served-as"  # the supervisor's label on a ReplicaSet: its last revision that served
PIN = "tunestack.dev/model"  # on a server's Deployment the model that was deployed, and on a pod its own
COMPLETES_TEXT = "tunestack.dev/completes-text"  # on a replica whose model is asked without a chat template
ATTEMPT = "tunestack.dev/attempt"
NODE_SHARE = "tunestack.dev/node-share"  # of a replica, as a fraction
POOL_NODES = "tunestack.dev/pool-nodes"  # the `max_nodes` of a server's pool, unless that can always grow
UNDONE = "tunestack.dev/undone"  # on a server's Deployment: why the supervisor undid its rollout
LAST_WORDS = "tunestack.dev/last-words"  # of a failed replica: on its ReplicaSet, which no reviewer may read
ENGINE, CHECK = "engine", "check"  # a replica's containers
SERVER_START_SECONDS = 3600  # in which a replica that has a node must be ready

OUR_FINALIZERS = ("batch.kubernetes.io/job-tracking", "kueue.x-k8s.io/resource-in-use")
OVERDUE_SECONDS = 30  # past the end of a pod's grace period


def path_of(resource: Resource, namespace: str | None, name: str = "") -> str:
    """Returns the API's path of an object, or of all of its type. With no namespace, it is the cluster's."""
    group, version, plural = resource
    top, within = f"apis/{group}" if group else "api", f"namespaces/{namespace}/" if namespace else ""
    return f"{top}/{version}/{within}{plural}/{name}".rstrip("/")


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def conditions(manifest: Manifest, status: str = "True") -> dict[str, Manifest]:
    """Returns the object's conditions that have this status, by type."""
    found = manifest.get("status", {}).get("conditions") or []
    return {condition["type"]: condition for condition in found if condition["status"] == status}


def outcome(workload: Manifest) -> Phase:
    """Returns what the workload's controller says of it."""
    holding = conditions(workload).keys()
    if holding & SUCCEEDED:
        return "finished"
    return "failed" if "Failed" in holding and not evicted(workload) else "active"


def evicted(workload: Manifest) -> bool:
    """Tells whether an MPIJob is called failed for an evicted worker. Its other pods go on all the same."""
    reason = conditions(workload).get("Failed", {}).get("reason")
    return reason == "MPIJobEvicted" and not workload["status"].get("completionTime")


def revision(workload: Manifest) -> tuple[str, int] | None:
    """Returns the digest of the settings that the workload was deployed with, and its attempt."""
    settings, _, attempt = workload["metadata"].get("annotations", {}).get(REVISION, "").rpartition("-")
    return (settings, int(attempt)) if settings else None


def suspended(workload: Manifest) -> bool:
    return bool(workload["spec"].get("runPolicy", workload["spec"]).get("suspend"))


def suspension(workload: Manifest, suspend: bool) -> Manifest:
    """Returns the patch that suspends or resumes a workload."""
    spec = {"suspend": suspend}
    return {"spec": {"runPolicy": spec} if "runPolicy" in workload["spec"] else spec}


def deactivated(queued: Manifest | None) -> bool:
    """Tells whether `queued`, Kueue's Workload for a run, is deactivated, and so is never admitted."""
    return bool(queued and queued.get("spec", {}).get("active") is False)


def without_finalizers(manifest: Manifest) -> Manifest | None:
    """Returns the patch that frees an object of ours from Job's and Kueue's finalizers, if it has any."""
    metadata = manifest["metadata"]
    others = [name for name in metadata.get("finalizers", ()) if name not in OUR_FINALIZERS]
    if others == metadata.get("finalizers", []):
        return None
    return {"metadata": {"resourceVersion": metadata["resourceVersion"], "finalizers": others}}


def over(pod: Manifest) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def terminating(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def node_of(pod: Manifest) -> str | None:
    return pod["spec"].get("nodeName") or None


def scheduled_at(pod: Manifest) -> float:
    since = conditions(pod).get("PodScheduled", {}).get("lastTransitionTime")
    return timestamp(since or pod["metadata"]["creationTimestamp"])


def started(pod: Manifest) -> bool:
    """Tells whether its program has begun. An init container that downloads counts; a sidecar doesn't."""
    sidecars = {c["name"] for c in pod["spec"].get("initContainers", []) if c.get("restartPolicy")}
    statuses = pod["status"].get("initContainerStatuses", [])
    downloading = any("running" in s["state"] for s in statuses if s["name"] not in sidecars)
    return downloading or pod["status"]["phase"] != "Pending"


def lost_since(pod: Manifest, now: float) -> float | None:
    """Returns when the pod's node was found to be lost, as far as the pod alone can tell.

    The node controller marks such a pod as not ready, and leaves its containers as ready.
    A pod that wasn't ready before is evicted after five minutes, and then nothing finishes its deletion.
    """
    unready = conditions(pod, "False").get("Ready")
    if unready and "ContainersReady" in conditions(pod) and not pod["spec"].get("readinessGates"):
        return timestamp(unready["lastTransitionTime"])
    if terminating(pod) and now > (due := timestamp(pod["metadata"]["deletionTimestamp"])) + OVERDUE_SECONDS:
        return due
    return None


def refused_start(pod: Manifest) -> str | None:
    """Returns what the pod's kubelet says if it has tried to start a container, and failed."""
    statuses = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    for waiting in (status["state"]["waiting"] for status in statuses if "waiting" in status["state"]):
        if waiting.get("message"):
            return f"{waiting.get('reason')}: {waiting['message']}"
    return None


def event_time(event: Manifest) -> str:
    return str(event.get("lastTimestamp") or event.get("eventTime") or "")


def why_no_node(release: str, events: Iterable[Manifest]) -> str | None:
    """Returns the last word on why a run's pods got no node, as `REASON: MESSAGE`. The pods may be gone.

    The autoscaler's failure says more than what follows it while it backs off.
    """
    own = [
        event
        for event in sorted(events, key=event_time, reverse=True)
        if event["involvedObject"]["kind"] == "Pod"
        and event["involvedObject"]["name"].startswith(f"{release}-")
    ]
    for reason in ("FailedScaleUp", "NotTriggerScaleUp", "FailedScheduling"):
        for event in (each for each in own if each.get("reason") == reason):
            return f"{reason}: {event.get('message', '')}"[:400]
    return None


@dataclass(frozen=True)
class AwaitedRun:
    """A run of a child's parent, which the child's workload is held for."""

    run: str
    release: str
    attempt: int
    """As it was when the child was deployed."""


def awaited(workload: Manifest) -> list[AwaitedRun]:
    """Returns the runs that a workload is held for; none once it has been released."""
    listed = workload["metadata"].get("annotations", {}).get(WAITS_FOR, "[]")
    return [AwaitedRun(each["run"], each["release"], each["attempt"]) for each in json.loads(listed)]


def failed_pods(pods: Iterable[Manifest]) -> list[Manifest]:
    return [pod for pod in pods if pod["status"]["phase"] == "Failed" and not terminating(pod)]


def mpi_role(pod: Manifest) -> str:
    return "launcher" if ROLE_LABEL in pod["metadata"]["labels"] else "worker"


def failed_workers(pods: Iterable[Manifest]) -> list[Manifest]:
    """Returns an MPIJob's workers that have failed. Once one is deleted, the operator creates it again."""
    return [pod for pod in failed_pods(pods) if mpi_role(pod) == "worker"]
