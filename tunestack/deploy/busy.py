"""Tells whether anyone is using an environment, for `down --if-idle`."""

import time

from stacks.cloud.kubernetes_api import NODES, Cluster
from stacks.config.environment import SYSTEM_POOL
from stacks.workloads.placement import POOL_LABEL
from trainer.supervisor import objects
from trainer.supervisor.objects import PODS, Manifest

# The namespaces of Kubernetes, of GKE, and of the operators.
SYSTEM_NAMESPACES = (
    "kube-",
    "gke-",
    "gmp-",
    "jobset-system",
    "kubeflow-system",
    "kueue-system",
    "mpi-operator",
)


def why_busy(cluster: Cluster) -> str | None:
    """Names an active run, or anyone's pod that runs on one of the pools; None if there is neither."""
    if "active" in cluster.workloads().values():
        return "an active run"
    nodes = {node["metadata"]["name"]: node for node in cluster.listed(NODES, "", needed=False, namespace="")}
    # Someone who may not look at the whole cluster goes by the runs' namespace.
    for pod in cluster.listed(PODS, "", needed=False, namespace="") or cluster.listed(PODS, ""):
        node = nodes.get(objects.node_of(pod))
        if _works(cluster, pod) and (not node or _in_a_pool(cluster, node["metadata"].get("labels", {}))):
            return f"the running pod {pod['metadata']['namespace']}/{pod['metadata']['name']}"
    return None


def _works(cluster: Cluster, pod: Manifest) -> bool:
    """Returns whether a pod is a reason to stay up. A dead run's pod, or a system pod, is not."""
    metadata, target = pod["metadata"], cluster.target
    if not objects.node_of(pod) or objects.over(pod) or not objects.started(pod):
        return False
    if metadata["namespace"] == target.namespace:
        system = bool({objects.RUN_LABEL, objects.ROLE_LABEL} & metadata.get("labels", {}).keys())
    else:
        system = metadata["namespace"].startswith((*SYSTEM_NAMESPACES, target.operators_namespace))
    on_every_node = any(
        owner["kind"] in ("DaemonSet", "Node") for owner in metadata.get("ownerReferences", [])
    )
    return not (system or on_every_node or objects.lost_since(pod, time.time()))


def _in_a_pool(cluster: Cluster, labels: dict[str, str]) -> bool:
    if cluster.target.on_gke:
        return labels.get(POOL_LABEL) != SYSTEM_POOL
    return any(
        pool.node_selector.items() <= labels.items() for pool in cluster.target.environment.pools.values()
    )
