"""Deletes an environment's pods and disks, and waits until they are gone."""

import sys
import time
from collections.abc import Callable

from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import CLAIMS, CRON_JOBS, RUNTIMES, VOLUMES, Cluster
from stacks.lifecycle.ownership import BUILT_IN, OPERATORS_KINDS, ClusterObject, Ownership
from stacks.workloads import supervisor
from trainer.launch.options import GRACE_SECONDS
from trainer.supervisor import objects
from trainer.supervisor.objects import PODS, ROLE_LABEL, RUN_LABEL, SERVER_LABEL, Manifest

PATIENCE_SECONDS = 300


def wait_for_pods(
    cluster: Cluster, pods: Callable[[], list[Manifest]], seconds: float = PATIENCE_SECONDS
) -> list[str]:
    """Deletes these pods, waits while they save, and gives up those on lost nodes. Returns the rest."""

    def left() -> list[str]:
        found = pods()
        for pod in found:
            if objects.lost_since(pod, time.time()):
                cluster.give_up(pod)
            elif not objects.terminating(pod):
                cluster.delete(PODS, pod, gracePeriodSeconds=GRACE_SECONDS)
        return [pod["metadata"]["name"] for pod in found]

    return until_none(left, "pods to save and end", seconds)


def wait_for_removed_runs(cluster: Cluster) -> None:
    """Waits for the pods of removed releases, which Helm doesn't."""
    ownership, standing, serving = Ownership(cluster), cluster.workloads(), cluster.servers()
    cron_jobs = cluster.listed(CRON_JOBS, "", needed=False)
    supervised = any(job["metadata"]["name"] == cluster.target.supervisor for job in cron_jobs)

    def pods() -> list[Manifest]:
        of_runs = cluster.listed(PODS, RUN_LABEL)
        orphans = [pod for pod in of_runs if pod["metadata"]["labels"][RUN_LABEL] not in standing]
        replicas = cluster.listed(PODS, SERVER_LABEL)
        orphans += [pod for pod in replicas if pod["metadata"]["labels"][SERVER_LABEL] not in serving]
        orphans += [] if supervised else cluster.listed(PODS, f"{ROLE_LABEL}={supervisor.ROLE}")
        return [pod for pod in orphans if ownership.ours(ClusterObject(PODS, pod))]

    if names := wait_for_pods(cluster, pods):
        raise CloudError(f"the pod {names[0]} doesn't go; see `kubectl describe pod`, and try again")
    # A runtime is created ahead of its release, which may never have followed.
    for runtime in cluster.listed(RUNTIMES, RUN_LABEL, needed=False):
        found = ClusterObject(RUNTIMES, runtime)
        if ownership.ours(found) and not ownership.installed(found):
            cluster.delete(RUNTIMES, runtime)


def empty_namespace(cluster: Cluster) -> None:
    """Deletes all workloads and claims in the runs' namespace on GKE, and lets the pods save."""
    # Were this cut short, a release without its workload would pass for a run that has ended.
    for record in cluster.listed(objects.CONFIG_MAPS, "owner=helm"):
        cluster.delete(objects.CONFIG_MAPS, record)
    controllers = [kind for kind in (*OPERATORS_KINDS, *BUILT_IN) if kind not in (CLAIMS, PODS)]
    for found in Ownership(cluster).everything(controllers, cluster.target.namespace):
        cluster.delete(found.resource, found.manifest)
    wait_for_pods(cluster, lambda: cluster.listed(PODS, ""))
    for claim in cluster.listed(CLAIMS, ""):
        cluster.delete(CLAIMS, claim)


def disks_left(cluster: Cluster) -> list[str]:
    """Waits until the runs' namespace has no disks. Returns all those that would outlive the cluster."""

    def disks(namespace: str | None) -> list[str]:
        return [
            volume["spec"]["csi"]["volumeHandle"] if "csi" in volume["spec"] else volume["metadata"]["name"]
            for volume in cluster.listed(VOLUMES, "", namespace="")
            if namespace in (None, volume["spec"].get("claimRef", {}).get("namespace"))
            and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
        ]

    if all(map(objects.terminating, cluster.listed(CLAIMS, ""))):
        until_none(lambda: disks(cluster.target.namespace), "disks to be deleted")
    return disks(None)


def until_none(left: Callable[[], list[str]], what: str, seconds: float = PATIENCE_SECONDS) -> list[str]:
    """Polls until `left` is empty, and returns what is still left when the time is up."""
    deadline, told = time.monotonic() + seconds, False
    while (names := left()) and time.monotonic() < deadline:
        if not told:
            print(f"Waiting for {what}: {', '.join(names[:5])}", file=sys.stderr)
            told = True
        time.sleep(1)
    return names
