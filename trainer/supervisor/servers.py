"""Undoes a server's rollout whose new replica fails, and finds the runs that keep a replica from its node.

Kubernetes would restart a failed replica for ever, on a node that is billed, and can't go back by itself.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from trainer.errors import EXIT_BAD_INPUT
from trainer.supervisor import objects
from trainer.supervisor.api import KubernetesClient
from trainer.supervisor.objects import DEPLOYMENTS, REPLICA_SETS, Manifest

MOST_FAILURES = 3  # of a new replica's containers, for any cause but its check's finding
PENDING_SECONDS = 45  # in which a replica has no node, before a run gives way
LAST_LINES = 12  # of a failed container's output, which goes with its pod
TEMPLATE_HASH = "pod-template-hash"


@dataclass(frozen=True)
class ReplicaFailure:
    """The reason why a replica isn't going to be ready."""

    cause: str
    """In our own words, which quote no row."""
    last_words: str = ""
    may_pass: bool = False
    """Whether a later start may still succeed, as after an outage of the hub."""


@dataclass(frozen=True)
class Rollout:
    """A server's Deployment with its ReplicaSets, one for each version, and their pods."""

    deployment: Manifest
    versions: list[Manifest]
    """The newest last."""
    pods: list[Manifest]

    @classmethod
    def of(
        cls, deployment: Manifest, replica_sets: Sequence[Manifest], pods: Sequence[Manifest]
    ) -> "Rollout":
        """Picks the Deployment's own from those of all servers."""
        versions = sorted(_owned(replica_sets, deployment), key=_revision)
        return cls(deployment, versions, [pod for version in versions for pod in _owned(pods, version)])

    @property
    def name(self) -> str:
        return str(self.deployment["metadata"]["name"])

    @property
    def is_observed(self) -> bool:
        """Whether its controller has acted on the last change, so that the newest version is wanted."""
        return bool(
            self.deployment["status"].get("observedGeneration") == self.deployment["metadata"]["generation"]
        )

    @property
    def new_pods(self) -> list[Manifest]:
        own = _owned(self.pods, self.versions[-1]) if self.versions else []
        return [pod for pod in own if not (objects.terminating(pod) or objects.over(pod))]

    def failure(self, now: float) -> ReplicaFailure | None:
        """Returns why the newest version fails, if none of its replicas is ready."""
        if not (self.is_observed and self.versions) or _is_available(self.versions[-1]):
            return None
        return next(filter(None, (replica_failure(pod, now) for pod in self.new_pods)), None)

    @property
    def undone(self) -> ReplicaFailure | None:
        """The failure for which the last rollout was undone."""
        if not (cause := self.deployment["metadata"]["annotations"].get(objects.UNDONE)):
            return None
        kept = (
            version["metadata"]["annotations"].get(objects.LAST_WORDS) for version in reversed(self.versions)
        )
        return ReplicaFailure(cause, next((words for words in kept if words is not None), ""))

    def undoing(self, failure: ReplicaFailure) -> Manifest | None:
        """Returns the Deployment as it was when it last served, or without replicas if it never has.

        Returns None if it is best to go on trying: it has served since its deploy, or was gone back to.
        """
        *earlier, newest = self.versions
        serving = list(filter(_is_available, earlier))
        if not serving and (_served_as(newest) == _revision(newest) or self.undone):
            return None
        metadata, spec = self.deployment["metadata"], self.deployment["spec"]
        if fallbacks := serving or sorted(filter(_served_as, earlier), key=_served_as):
            template = json.loads(json.dumps(fallbacks[-1]["spec"]["template"]))
            del template["metadata"]["labels"][TEMPLATE_HASH]
            spec = spec | {"template": template}
        elif failure.may_pass:
            return None
        else:
            spec = spec | {"replicas": 0}
        annotations = metadata["annotations"] | {objects.UNDONE: failure.cause}
        return self.deployment | {"metadata": metadata | {"annotations": annotations}, "spec": spec}


def replica_failure(pod: Manifest, now: float) -> ReplicaFailure | None:
    """Takes a replica that isn't ready."""
    unready = objects.conditions(pod, "False").get("Ready", {}).get("lastTransitionTime")
    since = max(objects.scheduled_at(pod), objects.timestamp(unready) if unready else 0)
    is_overdue = objects.node_of(pod) and now - since >= objects.SERVER_START_SECONDS
    for status in pod["status"].get("containerStatuses", []):
        end = status["state"].get("terminated") or status.get("lastState", {}).get("terminated")
        if not end or status["ready"]:
            continue
        errors = re.findall(r"^error: (.*)", end.get("message", ""), re.MULTILINE)
        if status["name"] == objects.CHECK and end["exitCode"] == EXIT_BAD_INPUT and errors:
            return ReplicaFailure(errors[-1][:600])
        if status["restartCount"] + ("terminated" in status["state"]) >= MOST_FAILURES:
            how = (
                "ran out of memory" if end.get("reason") == "OOMKilled" else f"exited with {end['exitCode']}"
            )
            last = "\n".join(end.get("message", "").strip().splitlines()[-LAST_LINES:])
            return ReplicaFailure(
                f"its {status['name']} container keeps failing, and last {how}", last, not is_overdue
            )
    if is_overdue:
        cause = f"a replica had a node for {objects.SERVER_START_SECONDS // 60} minutes, and wasn't ready"
        return ReplicaFailure(cause, (objects.refused_start(pod) or "")[:600])
    return None


def rollouts(api: KubernetesClient, pods: Sequence[Manifest]) -> list[Rollout]:
    replica_sets = api.items(REPLICA_SETS, objects.SERVER_LABEL)
    return [Rollout.of(each, replica_sets, pods) for each in api.items(DEPLOYMENTS, objects.SERVER_LABEL)]


def watch(api: KubernetesClient, rollout: Rollout, now: float) -> None:
    """Notes which versions have served, and undoes the newest if it fails."""
    for version in rollout.versions:
        if _is_available(version) and _served_as(version) != _revision(version):
            noted = {"metadata": {"labels": {objects.SERVED_AS: str(_revision(version))}}}
            api.call("PATCH", REPLICA_SETS, version["metadata"]["name"], noted)
    if (failure := rollout.failure(now)) and (undone := rollout.undoing(failure)):
        print(f"Undoing the rollout of {rollout.name}: {failure.cause}", file=sys.stderr)
        kept = {"metadata": {"annotations": {objects.LAST_WORDS: failure.last_words}}}
        api.call("PATCH", REPLICA_SETS, rollout.versions[-1]["metadata"]["name"], kept)
        api.call("PUT", DEPLOYMENTS, rollout.name, undone)


def displaced(
    servers: Sequence[Rollout], run_pods: Sequence[Manifest], now: float
) -> Iterator[tuple[str, str]]:
    """Yields the uid of each replica that a full pool has no room for, and a run that is in its way.

    The youngest run comes first. A pool that may still grow gets a node instead.
    """
    replicas = [pod for each in servers for pod in each.pods if not objects.over(pod)]
    for rollout in servers:
        most_nodes = rollout.deployment["metadata"]["annotations"].get(objects.POOL_NODES)
        for pod in rollout.new_pods if most_nodes else ():
            unplaced = objects.conditions(pod, "False").get("PodScheduled")
            if not unplaced or now - objects.timestamp(unplaced["lastTransitionTime"]) < PENDING_SECONDS:
                continue
            servers_here, runs_here = (_beside(pod, others) for others in (replicas, run_pods))
            nodes = set(map(objects.node_of, servers_here + runs_here))
            is_full = len(nodes) >= int(most_nodes)
            if not is_full or any(map(objects.terminating, servers_here + runs_here)):
                continue
            for run in sorted(
                runs_here, key=lambda each: each["metadata"]["creationTimestamp"], reverse=True
            ):
                staying = (each for each in servers_here if objects.node_of(each) == objects.node_of(run))
                if sum(map(_share, [pod, *staying])) <= 1:
                    yield pod["metadata"]["uid"], run["metadata"]["labels"][objects.RUN_LABEL]


def _beside(pod: Manifest, others: Sequence[Manifest]) -> list[Manifest]:
    """Returns those that hold a node of the pod's pool."""
    pool = pod["spec"].get("nodeSelector")
    placed = (each for each in others if objects.node_of(each) and not objects.over(each))
    return [each for each in placed if each["spec"].get("nodeSelector") == pool]


def _share(pod: Manifest) -> Fraction:
    return Fraction(pod["metadata"]["annotations"][objects.NODE_SHARE])


def _owned(found: Sequence[Manifest], owner: Manifest) -> list[Manifest]:
    uid = owner["metadata"]["uid"]
    return [
        each for each in found if any(o["uid"] == uid for o in each["metadata"].get("ownerReferences", ()))
    ]


def _revision(version: Manifest) -> int:
    return int(version["metadata"].get("annotations", {}).get("deployment.kubernetes.io/revision", 0))


def _is_available(version: Manifest) -> bool:
    return bool(version["status"].get("readyReplicas"))


def _served_as(version: Manifest) -> int:
    """Returns 0 if it never has served. A version that is deployed again gets a new revision."""
    return int(version["metadata"]["labels"].get(objects.SERVED_AS, 0))
