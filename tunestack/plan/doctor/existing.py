"""Checks an existing cluster: its context, the claim, the operators and the pools' nodes."""

from collections.abc import Iterator

from kubernetes.utils import parse_quantity

from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import CLAIMS, NODES, request
from stacks.config.operators import APIS, Operator
from stacks.lifecycle import installation
from stacks.workloads.checks import OPERATORS
from stacks.workloads.placement import GPU, ZONE_LABEL
from trainer.errors import BadInput
from trainer.supervisor.objects import Manifest, conditions
from tunestack.plan.doctor.deploy import Deploy, named
from tunestack.plan.doctor.findings import Finding, failed_if


def context(deploy: Deploy) -> Iterator[Finding]:
    """Checks that the cluster answers. If this fails, nothing else is asked."""
    try:
        cluster = deploy.cluster()
        with cluster.translate_errors():
            request(cluster.api, "GET", "apis")
    except BadInput as error:
        yield Finding("context", "failed", error.problems[0].message)
    except CloudError as error:
        yield Finding("context", "failed", str(error))
    else:
        yield Finding("context", "passed", f"the cluster at {cluster.api.configuration.host} answers")


def claim(deploy: Deploy) -> Iterator[Finding]:
    name, namespace = str(deploy.target.claim), deploy.target.namespace
    found = deploy.cluster().get(CLAIMS, name, namespace)
    stops = deploy.pending()
    if found is None:
        fix = "create it, or correct existing_cluster.namespace and volume_claim"
        yield Finding("claim", failed_if(stops), f"{namespace} has no claim {name}", fix)
    elif found["status"].get("phase") == "Lost":
        yield Finding("claim", failed_if(stops), f"{name} has lost its volume", "make a new one")
    elif "ReadWriteMany" not in (modes := found["spec"]["accessModes"]):
        several = [run for run in stops if run.compute.nodes > 1]
        whose = f"the pods of {named(several)}" if several else "runs"
        fix = f"{whose} can share it only on one node"
        yield Finding("claim", "warning", f"{name} is {', '.join(modes)}", fix)
    elif found["status"].get("phase") != "Bound":
        fix = "unless its class waits for a pod, runs wait"
        yield Finding("claim", "warning", f"{name} has no volume yet", fix)
    else:
        yield Finding("claim", "passed", f"{name} is bound, and every node can write to it")


def operator(deploy: Deploy, name: Operator) -> Iterator[Finding]:
    check, cluster, (group, version, plural) = f"operator {name}", deploy.cluster(), APIS[name].resource
    installs = name in deploy.environment.operators_to_install
    stops = name == "kueue" or any(OPERATORS.get(run.kind) == name for run in deploy.pending())
    try:
        found = installation.find(cluster, name)
    except CloudError as error:
        if installs or error.status != 403:
            raise
        # Someone with rights in one namespace can still see which types are served.
        served = APIS[name].resource in cluster.kinds(group, version)
        found = installation.Installation("theirs" if served else "absent")
    if found.problem:
        yield Finding(check, failed_if(installs or stops), found.problem)
    elif found.state == "theirs":
        yield Finding(check, "passed", "the cluster has it already, and it is used and left as it is")
    elif found.state == "crds" and installs and name == "jobset":
        yield Finding(check, "passed", "the cluster has its CRD already, which is used and left as it is")
    elif found.state == "crds":
        fix = "unless one runs elsewhere, install it, or delete the CRDs so that `up` can"
        yield Finding(check, "warning", "the cluster has its CRDs, but no controller can be seen", fix)
    elif found.state == "ours":
        yield Finding(check, "passed", "an earlier deploy installed it")
    elif installs:
        yield Finding(check, "passed", "`up` installs it")
    else:
        fix = "install it, remove it from operators, or set install_operators: true"
        yield Finding(check, failed_if(stops), f"the cluster has no {plural} of {group}/{version}", fix)


def nodes(deploy: Deploy, name: str) -> Iterator[Finding]:
    """Checks that a pool has enough nodes. It never fails, since an autoscaler may add some."""
    cluster, pool, wanted = deploy.cluster(), deploy.environment.pools[name], deploy.environment.node(name)
    selector = ",".join(f"{label}={value}" for label, value in pool.node_selector.items())
    labelled = cluster.listed(NODES, selector, namespace="")
    needs = {"cpu": wanted.cpus, "memory": wanted.memory_gb * 2**30, GPU: wanted.gpus}

    def serves(node: Manifest) -> bool:
        has = node["status"].get("allocatable", {})
        large = all(float(parse_quantity(has.get(kind, 0))) >= need for kind, need in needs.items())
        return "Ready" in conditions(node) and large and not node["spec"].get("unschedulable")

    count = sum(map(serves, labelled))
    zones = {node["metadata"].get("labels", {}).get(ZONE_LABEL) for node in labelled} - {None}
    if len(zones) > 1 and (spread := [run for run in deploy.pending(name) if run.compute.nodes > 1]):
        message = f"its nodes are in {len(zones)} zones, and {named(spread)} takes several if one has no room"
        fix = f"to forbid that, add {ZONE_LABEL} to its node_selector"
        yield Finding(f"pool {name}", "warning", message, fix)
    message = f"{count} of the {len(labelled)} nodes that it selects are ready and large enough"
    if count >= pool.max_nodes:
        yield Finding(f"pool {name}", "passed", message)
    else:
        fix = "unless the cluster adds nodes, correct its node_selector, cpus, memory_gb or max_nodes"
        yield Finding(f"pool {name}", "warning", f"{message}, and max_nodes is {pool.max_nodes}", fix)
