"""Reads a server as the cluster has it: its Deployment, its versions and their pods."""

from __future__ import annotations

from dataclasses import dataclass

from stacks.cloud.kubernetes_api import Cluster
from trainer.errors import BadInput, suggest
from trainer.supervisor import objects
from trainer.supervisor.servers import Rollout
from tunestack.runs.live import LivePod, events
from tunestack.runs.waiting import why_pods_wait


@dataclass(frozen=True)
class LiveServer:
    """A deployed server."""

    cluster: Cluster
    rollout: Rollout

    @classmethod
    def all_in(cls, cluster: Cluster | None) -> dict[str, LiveServer]:
        if not (cluster and (deployments := cluster.servers())):
            return {}
        versions, pods = (
            cluster.listed(kind, objects.SERVER_LABEL) for kind in (objects.REPLICA_SETS, objects.PODS)
        )
        return {name: cls(cluster, Rollout.of(each, versions, pods)) for name, each in deployments.items()}

    @classmethod
    def named(cls, cluster: Cluster | None, name: str, env: str) -> LiveServer:
        if not cluster:
            raise BadInput(f"{env} is down, so nothing is served; `tunestack up --env {env}` brings it up")
        if name not in (found := cls.all_in(cluster)):
            is_pinned = name in cluster.target.environment.serve
            fix = f"`tunestack up --env {env}` deploys it" if is_pinned else suggest(name, found)
            raise BadInput(f"{env} has no server '{name}'; {fix}")
        return found[name]

    @property
    def name(self) -> str:
        return self.rollout.name

    @property
    def pods(self) -> list[LivePod]:
        return sorted(map(LivePod, self.rollout.pods), key=lambda pod: (pod.created, pod.name))

    @property
    def ready(self) -> list[LivePod]:
        """Those that take traffic, the newest last."""
        current = (pod for pod in self.pods if not objects.terminating(pod.manifest))
        return [pod for pod in current if "Ready" in objects.conditions(pod.manifest)]

    def why_waiting(self) -> str | None:
        """Says what its newest replicas are doing, unless all are ready."""
        unready = [LivePod(pod) for pod in self.rollout.new_pods if "Ready" not in objects.conditions(pod)]
        if held := [pod for pod in unready if pod.status["phase"] == "Pending"]:
            return why_pods_wait(held, events(self.cluster), list, self.cluster.target.name)
        if not unready:
            refusal = objects.conditions(self.rollout.deployment).get("ReplicaFailure")
            return (
                f"the cluster refuses its pods; see to what it names\n{refusal['message']}"
                if refusal
                else None
            )
        containers = [status for pod in unready for status in pod.containers]
        if any(status["restartCount"] and not status["ready"] for status in containers):
            return f"a replica has failed, and is started again; `tunestack logs {self.name}` shows why"
        if all(status["ready"] for status in containers if status["name"] == objects.ENGINE):
            return "a new replica is answering held-out rows, and takes traffic once they match the run's"
        return "a new replica is loading its model"

    def refreshed(self, cluster: Cluster) -> tuple[LiveServer, bool]:
        found = self.all_in(cluster).get(self.name)
        return found or self, bool(found)
