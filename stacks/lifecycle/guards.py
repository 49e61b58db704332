"""Stops a teardown on GKE that would delete a protected cluster, other people's work, or results."""

import contextlib

from google.api_core.exceptions import NotFound

from stacks.cloud import buckets
from stacks.cloud.kubernetes_api import Cluster
from stacks.config.catalog import CLUSTER_USD, NAT_USD, SYSTEM_NODE_USD
from stacks.config.target import Target
from stacks.lifecycle.order import DELETE_OTHERS
from stacks.lifecycle.ownership import Ownership, listing
from stacks.lifecycle.releases import releases_in
from trainer.errors import BadInput, Problem
from trainer.storage.client import PATIENTLY

MOST_LISTED = 50


def require_unprotected(target: Target) -> None:
    if target.environment.protect:
        message = "keeps the cluster from being deleted; set it to false first"
        raise BadInput(Problem(message, "protect", target.name))


def require_only_ours(cluster: Cluster, namespace: str = "") -> None:
    """Refuses while the cluster, or one namespace, has claims or workloads that neither we nor GKE made."""
    if not (others := Ownership(cluster).others_workloads(namespace)):
        return
    name = cluster.target.name
    raise BadInput(
        f"{name} stays up, because these aren't its own and would be deleted with it: "
        f"{listing(others, MOST_LISTED)}. Idle, it costs about ${idle_usd(cluster.target):,.2f} a month, "
        f"without what these use. Move or delete them, or run `tunestack down --env {name} --delete-others` "
        f"(for cdktf, set {DELETE_OTHERS}={name})"
    )


def require_no_operator_kept(cluster: Cluster) -> None:
    if kept := list(releases_in(cluster, cluster.target.operators_namespace)):
        raise BadInput(
            f"{', '.join(kept)} is in use, and would be deleted with its namespace; delete what uses it, "
            f"or set {DELETE_OTHERS}={cluster.target.name}"
        )


def require_no_results(target: Target) -> None:
    """Keeps the base stack whole. Google would refuse only the bucket and the share, and let the rest go."""
    held = ["the Filestore share"] if target.environment.nfs else []
    with buckets.translate_errors(target.bucket), contextlib.suppress(NotFound):
        if any(buckets.bucket(target.bucket).list_blobs(max_results=1, **PATIENTLY)):
            held.insert(0, f"gs://{target.bucket}")
    if held:
        raise BadInput(
            f"{target.name}-base is kept, because it holds the results, in {' and '.join(held)}. "
            f"To delete those too, run `tunestack down --env {target.name} --purge`"
        )


def idle_usd(target: Target) -> float:
    """Returns what a teardown saves in a month."""
    system_node = 0 if target.environment.autopilot else SYSTEM_NODE_USD
    nat = 0 if target.environment.network else NAT_USD
    return CLUSTER_USD + system_node + nat
