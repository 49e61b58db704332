"""Builds Kueue's flavour and queues for each pool, with what its servers leave of it as the quota."""

import math
from typing import Any

from stacks.config.pool import QUEUED_SUFFIX
from stacks.config.target import Target
from stacks.workloads.placement import (
    GPU,
    QUEUED_TAINT,
    cpu_quantity,
    light_placement,
    placement,
    tolerations,
)
from stacks.workloads.serving.sharing import SharedPool

UNLIMITED = "1P"

# The chart takes this as one string, so what it would have set is stated again.
KUEUE_CONFIGURATION = {
    "apiVersion": "config.kueue.x-k8s.io/v1beta2",
    "kind": "Configuration",
    "health": {"healthProbeBindAddress": ":8081"},
    "metrics": {"bindAddress": ":8443"},
    "webhook": {"port": 9443},
    "leaderElection": {"leaderElect": True, "resourceName": "c1f6bfd2.kueue.x-k8s.io"},
    "clientConnection": {"qps": 300, "burst": 500},
    "integrations": {
        "frameworks": [
            *("batch/job", "jobset.x-k8s.io/jobset", "kubeflow.org/mpijob", "trainer.kubeflow.org/trainjob"),
            *("pod", "deployment", "statefulset", "leaderworkerset.x-k8s.io/leaderworkerset"),
            *("ray.io/rayjob", "ray.io/rayservice", "ray.io/raycluster", "workload.codeflare.dev/appwrapper"),
        ]
    },
    # GKE looks for a node only while a pod is pending. By default the pause between tries grows to an hour.
    "waitForPodsReady": {"timeout": "30m", "requeuingStrategy": {"backoffMaxSeconds": 60}},
}


def cluster_queues(target: Target) -> list[dict[str, Any]]:
    """Returns the cluster-wide objects. Flavours have no node labels, since each pod brings its own."""
    environment = target.environment
    if "kueue" not in environment.operators:
        return []
    objects = []
    together = f"{target.prefix}-together"
    if any(map(environment.queued, environment.pools)):
        config = {"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": together}
        objects += [
            _object(
                "ProvisioningRequestConfig",
                together,
                provisioningClassName="queued-provisioning.gke.io",
                managedResources=[GPU],
                # GKE takes a single pod set, and a launcher that also trains would be a second.
                podSetMergePolicy="IdenticalWorkloadSchedulingRequirements",
                # By default Kueue gives a run up after three requests that Google couldn't meet.
                retryStrategy={"backoffLimitCount": 10_000},
            ),
            _object(
                "AdmissionCheck",
                together,
                controllerName="kueue.x-k8s.io/provisioning-request",
                parameters=config,
            ),
        ]
    for pool_name in environment.pools:
        name, quotas = target.queue(pool_name), _quotas(target, pool_name)
        resources = [{"name": resource, "nominalQuota": quota} for resource, quota in quotas.items()]
        checks: dict[str, Any] = {}
        flavor = _object("ResourceFlavor", name)
        if environment.queued(pool_name):
            checks = {"admissionChecksStrategy": {"admissionChecks": [{"name": together}]}}
        if environment.queued(pool_name) and not environment.pools[pool_name].needs_queue:
            # Kueue adds the tolerations to each pod that it admits. The name is another than the plain
            # flavour's, or Kueue would ask for a node for a run that it had admitted to that one.
            flavor = _object(
                "ResourceFlavor", f"{name}-{QUEUED_SUFFIX}", tolerations=tolerations([QUEUED_TAINT])
            )
        flavors = [{"name": flavor["metadata"]["name"], "resources": resources}]
        objects += [
            flavor,
            _object(
                "ClusterQueue",
                name,
                namespaceSelector={"matchLabels": {"kubernetes.io/metadata.name": target.namespace}},
                resourceGroups=[{"coveredResources": list(quotas), "flavors": flavors}],
                **checks,
            ),
        ]
    return objects


def local_queues(target: Target) -> list[dict[str, Any]]:
    pools = target.environment.pools if "kueue" in target.environment.operators else ()
    return [_object("LocalQueue", target.queue(pool), clusterQueue=target.queue(pool)) for pool in pools]


def _quotas(target: Target, pool_name: str) -> dict[str, str]:
    """Returns a quota for every resource, as Kueue requires. Only one of them is a real limit."""
    nodes, gpus = SharedPool(target, pool_name).left, target.environment.node(pool_name).gpus
    quotas = dict.fromkeys(("cpu", "memory", "ephemeral-storage"), UNLIMITED)
    if gpus:
        return quotas | {GPU: str(int(nodes * gpus))}
    node = round(placement(target, pool_name, gpus=0).cpus * 1000)
    launchers = 0
    if {"mpi", "kubeflow-trainer"} & set(target.environment.operators):
        # Kueue counts MPI's launchers too. Their room stays short of a node, or a run too many would fit.
        launchers = round(light_placement(target, pool_name).cpus * 1000) * math.ceil(nodes)
        launchers = min(launchers, node - 1 - int(nodes % 1 * node))
    return quotas | {"cpu": cpu_quantity(int(nodes * node) + launchers)}


def _object(kind: str, name: str, **spec: Any) -> dict[str, Any]:
    head = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}}
    return head | ({"spec": spec} if spec else {})
