"""Removes the operators that we installed, and keeps each one that is still in use."""

import sys
import time
from collections.abc import Collection, Iterable

from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import NAMESPACES, Cluster
from stacks.config.operators import APIS, QUEUES
from stacks.config.target import ENVIRONMENT_LABEL
from stacks.lifecycle.draining import until_none
from stacks.lifecycle.installation import CRDS, WEBHOOKS, found_crds, namesake
from stacks.lifecycle.ownership import ClusterObject, Ownership, listing
from stacks.lifecycle.releases import Release, release_of, releases_in
from trainer.supervisor import objects
from trainer.supervisor.objects import DEPLOYMENTS, KUEUE_WORKLOADS, PODS, Manifest, Resource

CLUSTER_ROLES = ("rbac.authorization.k8s.io", "v1", "clusterroles")
ORDER = (QUEUES, *reversed(APIS))
RESTART_SECONDS = 60  # for Kueue, before it counts as dead


def clear(release: Release, *, delete_others: bool = False) -> bool:
    """Comes before Helm uninstalls a release of the operators stack. Returns False if it is kept instead."""
    cluster = release.cluster
    if why := _why_needed(release, delete_others):
        _keep(release, why)
        return False
    if release.name in (QUEUES, "kueue"):
        bypass_dead_kueue(cluster, delete_others=delete_others)
    if release.name == QUEUES:
        forget_removed_kinds(cluster, [release])
    _delete_remains(release, delete_others)
    for pod in cluster.listed(PODS, "", namespace=release.namespace):
        if objects.lost_since(pod, time.time()):  # It would keep the namespace for ever.
            cluster.give_up(pod)
    # Kubernetes makes an aggregated role again if it is deleted together with its parts, and Helm then waits.
    for role in _of(cluster, CLUSTER_ROLES, release.name):
        if "aggregationRule" in role:
            cluster.delete(CLUSTER_ROLES, role)
    if release.name == "jobset":
        _delete_jobset_crd(cluster)
    return True


def forget_removed_kinds(cluster: Cluster, releases: Iterable[Release]) -> None:
    """Makes our releases forget the objects that went with a CRD, as when its owner removed an operator.

    Helm can't uninstall a release that names a kind which the cluster no longer has.
    """
    groups = {api.resource[0] for api in APIS.values()}
    served = cluster.served_kinds(groups)

    def gone(manifest: Manifest) -> bool:
        group = manifest["apiVersion"].rpartition("/")[0]
        return group in groups and (group, manifest["kind"]) not in served

    for release in releases:
        if release.ours:
            release.forget(gone)


def remove_unused(cluster: Cluster, *, but: Collection[str] = (), delete_others: bool = False) -> list[str]:
    """Removes the unused releases that were kept, or that a killed deploy left. Returns their names."""
    found, removed = operators_releases(cluster), []
    for release in (found[name] for name in ORDER if name in found and name not in but):
        if release.ours and clear(release, delete_others=delete_others):
            release.uninstall()
            removed.append(release.name)
    return removed


def remove_namespace(cluster: Cluster) -> None:
    """Deletes the operators' namespace on an existing cluster, if we made it and nothing is left in it."""
    name = cluster.target.operators_namespace
    namespace = cluster.get(NAMESPACES, name)
    if not namespace or namespace["metadata"]["labels"].get(ENVIRONMENT_LABEL) != cluster.target.name:
        return
    if others := Ownership(cluster).others_workloads(name):
        print(f"Keeping the namespace {name}, which holds {listing(others)}", file=sys.stderr)
    elif not releases_in(cluster, name):
        cluster.delete(NAMESPACES, namespace)
        until_none(lambda: [name] if cluster.get(NAMESPACES, name) else [], "a namespace to go")


def operators_releases(cluster: Cluster) -> dict[str, Release]:
    """Returns the releases in the operators' namespace, unless those are a namesake's."""
    found = releases_in(cluster, cluster.target.operators_namespace, needed=False)
    return {} if found and namesake(cluster) else found


def bypass_dead_kueue(cluster: Cluster, *, delete_others: bool) -> None:
    """Removes the webhooks of a Kueue that is about to go, if it isn't running. They block any change."""
    if not (_dead_kueue(cluster) and (release := operators_releases(cluster).get("kueue"))):
        return
    if _why_shared(release, delete_others):
        return
    if until_none(lambda: _dead_kueue(cluster), "Kueue to start", RESTART_SECONDS):
        webhooks = [(kind, each) for kind in WEBHOOKS for each in _of(cluster, kind, "kueue")]
        for kind, webhook in webhooks:
            print(f"Removing {webhook['metadata']['name']}, as Kueue isn't running", file=sys.stderr)
            cluster.delete(kind, webhook)


def _why_shared(release: Release, delete_others: bool) -> str | None:
    """Returns why the release isn't this environment's alone to remove."""
    target, ownership = release.cluster.target, Ownership(release.cluster)
    if release.name in set(target.environment.operators) - set(target.environment.operators_to_install):
        return "install_operators is false"
    others = [found for found in _users(release, ownership) if not ownership.ours(found)]
    if release.name == "mpi":  # Its manifest has a namespace of its own.
        others += ownership.others_workloads("mpi-operator")
    if others and not delete_others:
        return f"it is used by {listing(others)}, which {target.name} didn't make"
    return None


def _why_needed(release: Release, delete_others: bool) -> str | None:
    cluster, ownership = release.cluster, Ownership(release.cluster)
    if why := _why_shared(release, delete_others):
        return why
    users = [found for found in _users(release, ownership) if not objects.terminating(found.manifest)]
    if ours := [found for found in users if ownership.ours(found) and ownership.installed(found)]:
        return f"it is still used by {listing(ours)}"
    if release.name == "jobset" and cluster.get(CRDS, APIS["kubeflow-trainer"].crd):
        return "Kubeflow Trainer needs it"
    return None


def _users(release: Release, ownership: Ownership) -> list[ClusterObject]:
    """Returns the objects that would go with the release, or that would keep it from going."""
    cluster = release.cluster
    if release.name == QUEUES:
        return _in_our_queues(ownership)
    api = next(api for name, api in APIS.items() if name == release.name)
    found = ownership.everything(cluster.kinds(*api.resource[:2]) if api.owns_group else [api.resource])
    return [each for each in found if release_of(each.manifest) != (release.namespace, release.name)]


def _in_our_queues(ownership: Ownership) -> list[ClusterObject]:
    """Returns the LocalQueues that lead to our ClusterQueues, and the Workloads that hold their quota."""
    local, shared = ((*KUEUE_WORKLOADS[:2], plural) for plural in ("localqueues", "clusterqueues"))
    ours = {each["metadata"]["name"] for each in _of(ownership.cluster, shared, QUEUES)}

    def queue_of(found: ClusterObject) -> str | None:
        if found.resource == local:
            return found.manifest.get("spec", {}).get("clusterQueue")  # type: ignore[no-any-return]
        admission = found.manifest.get("status", {}).get("admission") or {}
        return None if "Finished" in objects.conditions(found.manifest) else admission.get("clusterQueue")

    return [found for found in ownership.everything([local, KUEUE_WORKLOADS]) if queue_of(found) in ours]


def _keep(release: Release, why: str) -> None:
    cluster = release.cluster
    namespace = cluster.get(NAMESPACES, release.namespace)
    if namespace and not cluster.target.on_gke and found_crds(namespace) is None:
        # The state of a release before ours holds the namespace, and a destroy ignores `removed` blocks.
        raise CloudError(
            f"{release.name} must stay, because {why}, but this destroy would delete its namespace; "
            f"run `tunestack down --env {cluster.target.name}` instead, or deploy once first"
        )
    release.keep()
    print(f"Keeping {release.name}: {why}. The next deploy takes it over again.", file=sys.stderr)


def _delete_remains(release: Release, delete_others: bool) -> None:
    """Deletes what is left of our runs while the controller is there to remove its finalizers."""
    cluster = release.cluster

    def left() -> list[str]:
        ownership = Ownership(cluster)
        remains, unattended = _users(release, ownership), _dead_kueue(cluster)
        for found in (each for each in remains if delete_others or ownership.ours(each)):
            cluster.delete(found.resource, found.manifest)
            if unattended:
                cluster.remove_finalizers(found.resource, found.manifest)
        return [str(found) for found in remains]

    if names := until_none(left, f"what uses {release.name} to go"):
        raise CloudError(f"{names[0]} doesn't go, so {release.name} can't; see its finalizers, and try again")
    if release.name == QUEUES and _dead_kueue(cluster):
        for kind in cluster.kinds(*KUEUE_WORKLOADS[:2]):
            for each in _of(cluster, kind, QUEUES):
                cluster.remove_finalizers(kind, each)


def _delete_jobset_crd(cluster: Cluster) -> None:
    """Deletes the CRD if our release made it. Helm neither marks nor deletes what a chart has under crds/."""
    name = APIS["jobset"].crd
    crd, namespace = cluster.get(CRDS, name), cluster.get(NAMESPACES, cluster.target.operators_namespace)
    if not (crd and namespace) or release_of(crd)[1] or name in (found_crds(namespace) or ()):
        return
    if crd["metadata"]["creationTimestamp"] >= namespace["metadata"]["creationTimestamp"]:
        cluster.delete(CRDS, crd)
        until_none(lambda: [name] if cluster.get(CRDS, name) else [], "a CRD to be deleted", 60)


def _dead_kueue(cluster: Cluster) -> list[str]:
    """Returns the Deployments of our own Kueue that have no pod available."""
    found = _of(cluster, DEPLOYMENTS, "kueue")
    return [each["metadata"]["name"] for each in found if not each["status"].get("availableReplicas")]


def _of(cluster: Cluster, resource: Resource, release: str) -> list[Manifest]:
    """Returns the objects that a release of the operators stack made; none if we may not look."""
    found = cluster.listed(resource, "app.kubernetes.io/managed-by=Helm", namespace="", needed=False)
    return [each for each in found if release_of(each) == (cluster.target.operators_namespace, release)]
