"""Takes an environment down, once its pods have saved and ended."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path

from stacks.cloud.kubernetes_api import NODES, Cluster
from stacks.config.environment import SYSTEM_POOL
from stacks.config.operators import NAMESPACE_RESOURCE
from stacks.config.target import IN_CLUSTER, Target
from stacks.lifecycle import draining, guards, installation, removal
from stacks.lifecycle.order import DELETE_OTHERS, STEP
from stacks.lifecycle.ownership import Ownership, listing
from stacks.lifecycle.releases import releases_in
from stacks.lifecycle.steps import LifecycleSteps
from stacks.workloads.placement import POOL_LABEL
from trainer.errors import BadInput
from trainer.supervisor import objects
from trainer.supervisor.objects import PODS, Manifest
from tunestack.deploy import leftovers, runs, state
from tunestack.deploy.up import answer, confirm, deployed_cluster
from tunestack.plan.review import kept
from tunestack.terraform import StackFolder, synthesized

State = Mapping[str, Mapping[str, object]]  # each resource's attributes, by address

# For each type that Google protects: the attribute, and its value while it does.
PROTECTIONS = {
    "google_container_cluster": ("deletion_protection", True),
    "google_filestore_instance": ("deletion_protection_enabled", True),
    "google_storage_bucket": ("force_destroy", False),
}


def down(
    root: Path, target: Target, *, yes: bool, purge: bool, forget: bool, if_idle: bool, delete_others: bool
) -> str:
    """Takes the environment down, and returns a description of what is left."""
    _check(target, purge=purge, forget=forget, delete_others=delete_others)
    if state.bucket_is_missing(target):
        return f"{target.name} has no state bucket, so nothing is known to be up."
    with synthesized(root, target, "purge" if purge else "teardown") as stacks:
        state.move_to_bucket(root, target, stacks)
        stored = {part: stack.resources() for part, stack in stacks.items()}
        cluster = None if forget else deployed_cluster(target, stacks)
        if if_idle and cluster and (why := why_busy(cluster)):
            return f"{target.name} has {why}, and stays up."
        if cluster and target.on_gke and not delete_others:
            guards.require_only_ours(cluster)
        _ask(target, cluster, runs.DeployedRun.among(stored["workloads"].values()), yes=yes, purge=purge)
        if cluster:  # The stack takes this step too, unless its deploy was cut short.
            LifecycleSteps(target, delete_others=delete_others).before_removing_runs()
        if cluster and not target.on_gke:
            left = _leave_existing_cluster(cluster, stacks, stored)
        else:
            left = _delete_cluster(target, cluster, stacks, stored, purge=purge)
    return kept.describe(target, {} if purge else stored.get("base", {})) + left


def _leave_existing_cluster(
    cluster: Cluster, stacks: Mapping[str, StackFolder], stored: Mapping[str, State]
) -> str:
    """Destroys both stacks, and what their state lacks. Returns a line on the operators that are kept."""
    _destroy(stacks["workloads"], stored["workloads"])
    leftovers.remove_runs(cluster)
    # Without operators of ours, we may have no rights outside the runs' namespace.
    namespace = cluster.target.operators_namespace
    if not (stored["operators"] or removal.operators_releases(cluster)):
        return ""
    installation.mark_namespace(cluster)
    stacks["operators"].forget({NAMESPACE_RESOURCE} & stored["operators"].keys())
    _destroy(stacks["operators"], stored["operators"])
    held = [each["name"] for name, each in stored["operators"].items() if name.startswith("helm_release.")]
    removal.remove_unused(cluster, but=list(map(str, held)))
    removal.remove_namespace(cluster)
    if names := ", ".join(releases_in(cluster, namespace)):
        return (
            f"\nAlso kept, because they are in use: {names}, in {namespace}. The next deploy takes them over."
        )
    return ""


def _delete_cluster(
    target: Target,
    cluster: Cluster | None,
    stacks: Mapping[str, StackFolder],
    stored: Mapping[str, State],
    *,
    purge: bool,
) -> str:
    """Deletes the cluster, once Terraform has forgotten what is in it. Returns a line on the disks left."""
    inside = ("helm_", "kubernetes_", f"terraform_data.{STEP}")
    for part in IN_CLUSTER:
        stacks[part].forget(name for name in stored[part] if name.startswith(inside))
    disks = []
    if cluster:  # The pods need their account, their grants and NAT until they have saved.
        draining.empty_namespace(cluster)
        disks = draining.disks_left(cluster)
    for part in reversed(list(stacks)):
        if part in IN_CLUSTER and stored[part]:
            print(f"Destroying {stacks[part].name}", file=sys.stderr)
            stacks[part].apply(stacks[part].plan("-destroy", lookups=[]))
        elif purge or part != "base":
            stacks[part].export(DELETE_OTHERS, target.name)  # That has been seen to.
            _destroy(stacks[part], stored[part])
    return f"\nStill billed, so delete them yourself: the disks {', '.join(disks)}" if disks else ""


def _check(target: Target, *, purge: bool, forget: bool, delete_others: bool) -> None:
    guards.require_unprotected(target)
    if purge and not target.on_gke:
        raise BadInput(
            "--purge has nothing to delete on an existing cluster: its claim and namespace are yours"
        )
    if delete_others and not target.on_gke:
        raise BadInput("--delete-others is for GKE; on an existing cluster, only what is ours is deleted")
    if forget and target.on_gke:
        raise BadInput("--forget is for an existing cluster; on GKE, a deleted cluster is noticed without it")


def _ask(
    target: Target, cluster: Cluster | None, deployed: list[runs.DeployedRun], *, yes: bool, purge: bool
) -> None:
    states = cluster.workloads() if cluster else {}
    for run in deployed:
        if states.get(run.release) == "active":
            resumes = "" if purge else "; `up` resumes it"
            print(f"{run.run} is active and will be stopped{resumes}.", file=sys.stderr)
    for name in _serving(cluster) if cluster else ():
        again = "" if purge else "; its model is kept, and `up` serves it again"
        print(f"The server {name} will stop answering{again}.", file=sys.stderr)
    if cluster and target.on_gke and (others := Ownership(cluster).others_workloads()):
        print(
            f"Not ours, and deleted with the cluster: {listing(others, guards.MOST_LISTED)}.", file=sys.stderr
        )
    if not purge:
        confirm(f"Take {target.name} down? Its results are kept.", yes=yes)
        return
    question = (
        f"This deletes every result and promoted model of {target.name}, for good. "
        "Type the environment's name to go ahead:"
    )
    if answer(question, "--purge always needs the name, on standard input") != target.name:
        raise SystemExit("That isn't its name. Nothing was changed.")


def _destroy(stack: StackFolder, stored: State) -> None:
    if not stored:
        return
    print(f"Destroying {stack.name}", file=sys.stderr)
    for address, attributes in stored.items():
        key, value = PROTECTIONS.get(address.split(".")[0], ("", ""))
        if attributes.get(key) == value:
            # A destroy goes by the state, so the lifted protection must be applied first, and that alone.
            plan = stack.plan(f"-target={address}")
            if plan.changes and all(change.action == "update" for change in plan.changes):
                stack.apply(plan)
    stack.apply(stack.plan("-destroy"))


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
    """Names an active run, a server, or anyone's pod that runs on one of the pools. None if it is idle."""
    if "active" in cluster.workloads().values():
        return "an active run"
    if serving := _serving(cluster):
        return f"the server {serving[0]}"
    nodes = {node["metadata"]["name"]: node for node in cluster.listed(NODES, "", needed=False, namespace="")}
    # Someone who may not look at the whole cluster goes by the runs' namespace.
    for pod in cluster.listed(PODS, "", needed=False, namespace="") or cluster.listed(PODS, ""):
        node = nodes.get(objects.node_of(pod))
        if _works(cluster, pod) and (not node or _in_a_pool(cluster, node["metadata"].get("labels", {}))):
            return f"the running pod {pod['metadata']['namespace']}/{pod['metadata']['name']}"
    return None


def _serving(cluster: Cluster) -> list[str]:
    return [name for name, deployment in cluster.servers().items() if deployment["spec"]["replicas"]]


def _works(cluster: Cluster, pod: Manifest) -> bool:
    """Returns whether a pod is a reason to stay up. A dead run's pod, or a system pod, is not."""
    metadata, target = pod["metadata"], cluster.target
    if not objects.node_of(pod) or objects.over(pod) or not objects.started(pod):
        return False
    if metadata["namespace"] == target.namespace:
        system = bool(
            {objects.RUN_LABEL, objects.SERVER_LABEL, objects.ROLE_LABEL} & metadata.get("labels", {}).keys()
        )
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
