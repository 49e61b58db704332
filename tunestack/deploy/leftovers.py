"""Adopts or removes what a killed deploy left in the cluster, and Terraform's state doesn't know."""

import sys

from stacks.cloud.kubernetes_api import NAMESPACES, SERVICE_ACCOUNTS, Cluster
from stacks.config.target import ENVIRONMENT_LABEL
from stacks.lifecycle import draining
from stacks.lifecycle.releases import releases_in
from trainer.supervisor.objects import CONFIG_MAPS
from tunestack.terraform import Plan, StackFolder

_ADOPTED = {
    "kubernetes_config_map_v1": CONFIG_MAPS,
    "kubernetes_namespace_v1": NAMESPACES,
    "kubernetes_service_account_v1": SERVICE_ACCOUNTS,
}


def adopt(cluster: Cluster, stack: StackFolder, plan: Plan) -> bool:
    """Clears the way for what the plan creates. Returns whether that made the plan stale."""
    imported = False
    for change in plan.changes:
        if change.type == "helm_release" and change.after:
            # Helm refuses a release that it believes is being worked on. Without the record, it installs
            # again, and takes over the objects that it had made.
            name, namespace = change.after["name"], change.after["namespace"]
            stuck = f"owner=helm,name={name},status in (pending-install,pending-upgrade,pending-rollback)"
            for record in cluster.listed(CONFIG_MAPS, stuck, namespace=namespace):
                cluster.delete(CONFIG_MAPS, record)
        elif change.type in _ADOPTED and change.action == "create":
            metadata = change.after["metadata"][0]
            names = [metadata[key] for key in ("name", "namespace") if metadata.get(key)]
            found = cluster.get(_ADOPTED[change.type], *names)
            if found and found["metadata"].get("labels", {}).get(ENVIRONMENT_LABEL) == cluster.target.name:
                print(f"Taking over {names[0]} from an earlier deploy", file=sys.stderr)
                stack.run("import", change.address, "/".join(reversed(names)))
                imported = True
    return imported


def remove_runs(cluster: Cluster) -> None:
    """Deletes whatever is left of the workloads stack after it was destroyed on an existing cluster."""
    for release in reversed(releases_in(cluster, cluster.target.namespace).values()):
        if release.ours:
            release.uninstall()
    draining.wait_for_removed_runs(cluster)
    for each in cluster.listed(CONFIG_MAPS, f"{ENVIRONMENT_LABEL}={cluster.target.name}"):
        cluster.delete(CONFIG_MAPS, each)
