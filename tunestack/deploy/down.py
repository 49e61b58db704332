"""Takes an environment down: workloads, then operators, then the cluster, so that nothing waits in vain."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from stacks.workloads.target import IN_CLUSTER, Target
from trainer.errors import BadInput, Problem
from tunestack.deploy import kept, leftovers, runs, state
from tunestack.deploy.cluster import Cluster
from tunestack.deploy.prompts import answer, confirm
from tunestack.deploy.terraform import Stack, synthesized
from tunestack.deploy.up import standing_cluster

# For each type that Google protects: the attribute, and its value while it does.
PROTECTIONS = {
    "google_container_cluster": ("deletion_protection", True),
    "google_filestore_instance": ("deletion_protection_enabled", True),
    "google_storage_bucket": ("force_destroy", False),
}


def down(root: Path, target: Target, *, yes: bool, purge: bool, forget: bool, if_idle: bool) -> str:
    """What is left, in words."""
    _check(target, purge=purge, forget=forget)
    if state.bucket_is_missing(target):
        return f"{target.name} has no state bucket, so nothing is known to be up."
    with synthesized(root, target, "purge" if purge else "teardown") as stacks:
        state.move_to_bucket(root, target, stacks)
        held = {part: stack.resources() for part, stack in stacks.items()}
        cluster = None if forget else standing_cluster(target, stacks)
        deployed = runs.Deployed.among(held["workloads"].values())
        if if_idle and cluster and "active" in cluster.workloads().values():
            return f"{target.name} has an active run, and stays up."
        _ask(target, cluster, deployed, yes=yes, purge=purge)
        if cluster and deployed:
            runs.note_ended(cluster, deployed)
        for part in reversed(target.stacks):
            if held[part] and (purge or part != "base"):
                print(f"Destroying {stacks[part].name}", file=sys.stderr)
                _destroy(stacks[part], held[part], gone=part in IN_CLUSTER and not cluster)
            # Without operators of ours, we may have no rights outside the runs' namespace.
            ours = part == "workloads" or held[part] or target.environment.operators_to_install
            if cluster and ours and not target.on_gke:
                leftovers.remove(cluster, part)
    return kept.describe(target, {} if purge else held.get("base", {}))


def _check(target: Target, *, purge: bool, forget: bool) -> None:
    if target.environment.protect:
        raise BadInput(
            Problem("keeps the cluster from being deleted; set it to false first", "protect", target.name)
        )
    if purge and not target.on_gke:
        raise BadInput(
            "--purge has nothing to delete on an existing cluster: its claim and namespace are yours"
        )
    if forget and target.on_gke:
        raise BadInput("--forget is for an existing cluster; on GKE, a deleted cluster is noticed without it")


def _ask(
    target: Target, cluster: Cluster | None, deployed: list[runs.Deployed], *, yes: bool, purge: bool
) -> None:
    states = cluster.workloads() if cluster else {}
    for run in deployed:
        if states.get(run.release) == "active":
            print(
                f"{run.run} is active and will be stopped{'' if purge else '; `up` resumes it'}.",
                file=sys.stderr,
            )
    if not purge:
        confirm(f"Take {target.name} down? Its results are kept.", yes=yes)
        return
    question = (
        f"This deletes every result of {target.name}, for good. Type the environment's name to go ahead:"
    )
    if answer(question, "--purge always needs the name, on standard input") != target.name:
        raise SystemExit("That isn't its name. Nothing was changed.")


def _destroy(stack: Stack, held: Mapping[str, Mapping[str, object]], *, gone: bool) -> None:
    """With `gone`, the cluster that the stack deployed into no longer exists."""
    if gone:
        inside = [address for address in held if address.startswith(("helm_", "kubernetes_"))]
        stack.forget(inside)
        stack.apply(stack.plan("-destroy", lookups=[]))
        return
    for address, attributes in held.items():
        key, value = PROTECTIONS.get(address.split(".")[0], ("", ""))
        if attributes.get(key) == value:
            # A destroy goes by the state, so the lifted protection must be applied first, and that alone.
            plan = stack.plan(f"-target={address}")
            if plan.changes and all(change.action == "update" for change in plan.changes):
                stack.apply(plan)
    stack.apply(stack.plan("-destroy"))
