"""Reads runs as the cluster has them: their workloads, of any kind, their pods, and their supervisor."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kubernetes import client

from stacks.cloud.kubernetes_api import CRON_JOBS, RUNTIMES, TIMEOUT, Cluster, request
from stacks.workloads.workload import Manifest
from trainer.launch.options import LauncherOptions
from trainer.supervisor import objects
from trainer.supervisor.objects import PODS, RUN_LABEL, awaited, node_of, timestamp
from trainer.supervisor.usage import Usage

SILENCE_SECONDS = 300  # of the supervisor


@dataclass(frozen=True)
class LivePod:
    """One of a deployed run's pods, as the cluster has it."""

    manifest: Manifest

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def created(self) -> str:
        return str(self.manifest["metadata"]["creationTimestamp"])

    @property
    def status(self) -> Manifest:
        return dict(self.manifest["status"])

    @property
    def over(self) -> bool:
        return objects.over(self.manifest)

    @property
    def containers(self) -> list[Manifest]:
        """The statuses of our containers, without the sidecars that GKE adds."""
        statuses = self.status.get("initContainerStatuses", []) + self.status.get("containerStatuses", [])
        return [status for status in statuses if not status["name"].startswith("gke-")]

    @property
    def node(self) -> int | None:
        """The number under which its launcher saves its log. An MPI worker saves none."""
        arguments = self.manifest["spec"]["containers"][0].get("args", [])
        annotations = self.manifest["metadata"].get("annotations", {})
        if "--worker" in arguments:
            return None
        return int(annotations.get("batch.kubernetes.io/job-completion-index", 0))

    @property
    def leads(self) -> bool:
        """Whether rank 0's output goes to this pod's log."""
        return self.node == 0

    @property
    def lifetime(self) -> tuple[str, str]:
        """When it was created and when it ended, spelled as in the names of logs. "9" stands for never."""
        ends = [container["state"].get("terminated", {}).get("finishedAt") for container in self.containers]
        end = max(ends) if ends and all(ends) else "9"
        return re.sub("[-:]", "", self.created), re.sub("[-:]", "", end)


@dataclass
class LiveWorkload:
    """A deployed run's Job, JobSet, MPIJob or TrainJob, as the cluster has it."""

    cluster: Cluster
    resource: objects.Resource
    workload: Manifest

    @property
    def name(self) -> str:
        return str(self.workload["metadata"]["name"])

    @property
    def kind(self) -> str:
        """The workload's kind. In a list, the server leaves out that of a built-in object."""
        return str(self.workload.get("kind", "Job"))

    @property
    def succeeded(self) -> bool:
        return objects.outcome(self.workload) == "finished"

    @property
    def active(self) -> bool:
        return objects.outcome(self.workload) == "active" and not self.halted

    @cached_property
    def halted(self) -> str | None:
        """Why it will never go on, though its controller hasn't said that it has failed."""
        return self.cluster.why_halted(self.workload, {self.name: self.usage} if self.usage else {})

    @cached_property
    def usage(self) -> Usage | None:
        """The supervisor's record of this workload."""
        used = self.cluster.usages().get(self.name)
        return used if used and used.uid == self.workload["metadata"]["uid"] else None

    @cached_property
    def pods(self) -> list[LivePod]:
        return pods(self.cluster, self.name)

    @cached_property
    def options(self) -> LauncherOptions | None:
        """The options of the run's launcher. A run on torchtune has none."""
        holders = [self.workload]
        if self.kind == "TrainJob":
            holders = self.cluster.listed(RUNTIMES, f"{RUN_LABEL}={self.name}")
        for container in _containers(holders):
            if container.get("args", [""])[0].startswith("--via="):
                return LauncherOptions.parse(container["args"])
        return None

    @property
    def restarts(self) -> int:
        """The number of restarts, as far as the pods that remain can tell."""
        leaders = [pod for pod in self.pods if pod.leads]
        counts = [
            int(pod.manifest["metadata"]["labels"].get("jobset.sigs.k8s.io/restart-attempt", 0))
            for pod in self.pods
        ]
        if self.kind in ("Job", "MPIJob"):
            counts.append(len(leaders) - 1 + sum(c["restartCount"] for p in leaders for c in p.containers))
        return int(max(self.workload.get("status", {}).get("restarts", 0), *counts, 0))

    def delete(self, **options: Any) -> None:
        """Deletes the workload and its pods, which a Job would leave running by default."""
        path = objects.path_of(self.resource, self.cluster.target.namespace, self.name)
        with self.cluster.translate_errors(unless=[404]):
            request(self.cluster.api, "DELETE", path, propagation_policy="Background", **options)


def deployed(cluster: Cluster, selector: str = RUN_LABEL) -> dict[str, LiveWorkload]:
    """Returns the deployed runs, by id."""
    return {
        workload["metadata"]["annotations"][objects.RUN_ID]: LiveWorkload(cluster, resource, workload)
        for resource, workload in cluster.run_workloads(selector)
        if objects.RUN_ID in workload["metadata"].get("annotations", {})
    }


def pods(cluster: Cluster, release: str) -> list[LivePod]:
    """Returns a release's pods, oldest first."""
    found = cluster.listed(objects.PODS, f"{RUN_LABEL}={release}")
    return sorted(map(LivePod, found), key=lambda pod: (pod.created, pod.name))


def events(cluster: Cluster) -> list[Manifest]:
    """Returns the namespace's events, oldest first; none if we may not list them."""
    return sorted(cluster.listed(objects.EVENTS, "", needed=False), key=objects.event_time)


def output(cluster: Cluster, pod: LivePod, container: str, **options: Any) -> Iterator[bytes]:
    """Yields a container's log by line; nothing if its node can't be asked, or it hasn't started."""
    timeout = (TIMEOUT[0], 24 * 3600 if options.get("follow") else TIMEOUT[1])
    with cluster.translate_errors(unless=[400, 404, 500, 503]):
        yield from client.CoreV1Api(cluster.api).read_namespaced_pod_log(
            pod.name,
            cluster.target.namespace,
            container=container,
            _preload_content=False,
            _request_timeout=timeout,
            **options,
        )


def _containers(value: Any) -> Iterator[Manifest]:
    if isinstance(value, dict):
        yield from value.get("containers", ())
        value = [item for key, item in value.items() if key != "metadata"]
    for item in value if isinstance(value, list) else ():
        yield from _containers(item)


def supervisor_warning(cluster: Cluster) -> str | None:
    """Returns a warning if the supervisor hasn't run lately, though runs hold nodes or wait for it."""
    name = cluster.target.supervisor
    jobs = [job for job in cluster.listed(CRON_JOBS, "", needed=False) if job["metadata"]["name"] == name]
    if not jobs:
        return None
    checked = float(cluster.config_map(name).get("checked", 0))
    silent = time.time() - max(checked, timestamp(jobs[0]["metadata"]["creationTimestamp"]))
    if silent < SILENCE_SECONDS:
        return None
    if any(awaited(workload) for _, workload in cluster.run_workloads()):
        undone = "starts a run that waits for its parent"
    elif any(map(node_of, cluster.listed(PODS, RUN_LABEL))):
        undone = "ends a run that is stuck"
    else:
        return None
    return (
        f"the CronJob {name} hasn't run for {silent / 60:.0f} minutes, so nothing {undone}; "
        "check its pods, and that the nodes can pull supervisor.image"
    )
