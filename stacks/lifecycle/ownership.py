"""Tells the objects that an environment made from everyone else's."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from stacks.cloud.kubernetes_api import CLAIMS, CRON_JOBS, Cluster
from stacks.config.target import ENVIRONMENT_LABEL
from stacks.lifecycle.releases import Release, release_of, releases_in
from stacks.workloads.runtimes import KEPT_BY_HELM
from trainer.supervisor import objects
from trainer.supervisor.objects import PODS, ROLE_LABEL, RUN_LABEL, Manifest, Resource

# What holds data or starts pods. The server leaves the kind out of a list of built-in objects.
BUILT_IN = {
    CLAIMS: "PersistentVolumeClaim",
    objects.DEPLOYMENTS: "Deployment",
    ("apps", "v1", "statefulsets"): "StatefulSet",
    ("apps", "v1", "daemonsets"): "DaemonSet",
    objects.REPLICA_SETS: "ReplicaSet",
    CRON_JOBS: "CronJob",
    objects.WORKLOADS[None]: "Job",
    PODS: "Pod",
}
OPERATORS_KINDS = {
    objects.WORKLOADS["jobset"]: "JobSet",
    objects.WORKLOADS["mpi"]: "MPIJob",
    objects.WORKLOADS["kubeflow-trainer"]: "TrainJob",
}
GKE_NAMESPACES = ("kube-system", "gke-system", "gke-connect", "gke-mcs", "gke-gmp-system", "gmp-system")


@dataclass(frozen=True)
class ClusterObject:
    """A Kubernetes object's manifest, with its resource type."""

    resource: Resource
    manifest: Manifest

    @property
    def namespace(self) -> str:
        return str(self.manifest["metadata"].get("namespace", ""))

    @property
    def owners(self) -> list[Manifest]:
        return list(self.manifest["metadata"].get("ownerReferences", ()))

    def __str__(self) -> str:
        kind = BUILT_IN.get(self.resource) or self.manifest["kind"]
        return f"{kind} {self.namespace}/{self.manifest['metadata']['name']}".replace(" /", " ")


class Ownership:
    """The test of which Kubernetes objects an environment made. What can't be shown to be ours isn't."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.target = cluster, cluster.target

    def everything(self, resources: Iterable[Resource], namespace: str = "") -> list[ClusterObject]:
        """Returns these types' objects in one namespace, or in the whole cluster."""
        return [
            ClusterObject(resource, manifest)
            for resource in resources
            for manifest in self.cluster.listed(resource, "", namespace=namespace)
        ]

    def ours(self, found: ClusterObject) -> bool:
        target, labels = self.target, found.manifest["metadata"].get("labels", {})
        namespace, release = release_of(found.manifest)
        if namespace in (target.operators_namespace, target.setup_namespace):
            return True
        # On a shared cluster, another team's environment may have our name.
        within = target.on_gke or found.namespace in ("", target.namespace, target.operators_namespace)
        if within and labels.get(ENVIRONMENT_LABEL) == target.name:
            return True
        if not found.namespace and (namespace, release) == (target.namespace, target.prefix):
            return True
        if found.namespace != target.namespace:
            return False
        if namespace == target.namespace and release in self._releases:
            return self._releases[release].ours
        if namespace == target.namespace and release in (target.prefix, labels.get(RUN_LABEL)):
            return True  # Its release has just been removed.
        if run := _run_of(found.manifest):
            return bool(found.owners) and run not in self._others_runs
        return ROLE_LABEL in labels and ENVIRONMENT_LABEL not in labels  # a command's pod on the claim

    def installed(self, found: ClusterObject) -> bool:
        """Tells whether a release that still stands made the object, so that removing it is up to Helm."""
        if KEPT_BY_HELM.items() <= found.manifest["metadata"].get("annotations", {}).items():
            return False
        namespace, release = release_of(found.manifest)
        return (namespace == self.target.namespace and release in self._releases) or (
            namespace == self.target.operators_namespace and release in self._operators
        )

    def others_workloads(self, namespace: str = "") -> list[ClusterObject]:
        """Returns the claims and the workloads that neither we nor GKE made, without their own pods."""
        kinds, others = BUILT_IN | OPERATORS_KINDS, []
        for found in self.everything(kinds, namespace):
            derived = any(owner["kind"] in (*kinds.values(), "Node") for owner in found.owners)
            of_gke = found.namespace in GKE_NAMESPACES or found.namespace.startswith("gke-managed-")
            if not (derived or (of_gke and found.resource != CLAIMS) or self.ours(found)):
                others.append(found)
        return others

    @cached_property
    def _releases(self) -> dict[str, Release]:
        return releases_in(self.cluster, self.target.namespace)

    @cached_property
    def _operators(self) -> dict[str, Release]:
        return releases_in(self.cluster, self.target.operators_namespace, needed=False)

    @cached_property
    def _others_runs(self) -> set[str]:
        """The runs that carry our label but aren't ours, such as a rendered manifest that someone applied."""
        workloads = (ClusterObject(*each) for each in self.cluster.run_workloads())
        return {each.manifest["metadata"]["labels"][RUN_LABEL] for each in workloads if not self.ours(each)}


def _run_of(manifest: Manifest) -> str | None:
    """Returns the run in an object's label. Kueue's Workloads have it only in their pod templates."""
    templates = [each.get("template", {}) for each in manifest.get("spec", {}).get("podSets", ())]
    for each in (manifest, *templates):
        if run := each.get("metadata", {}).get("labels", {}).get(RUN_LABEL):
            return str(run)
    return None


def listing(found: Iterable[ClusterObject], most: int = 5) -> str:
    names = [str(each) for each in found]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
