"""Builds the roles by which the account that reviews pull requests reads our own namespaces, and no other.

It may not read pods, whose last words can quote rows.
"""

from stacks.config.target import Target
from stacks.workloads.workload import RBAC, Manifest, granted, rule
from trainer.supervisor.objects import CONFIG_MAPS, DEPLOYMENTS, KUEUE_WORKLOADS, WORKLOADS


def on_namespaces(target: Target) -> list[Manifest]:
    names = [target.operators_namespace, target.namespace, target.setup_namespace]
    own = {"apiGroups": [""], "resources": ["namespaces"], "resourceNames": names, "verbs": ["get"]}
    return _granted(target, "ClusterRole", {}, [own])


def within(target: Target, namespace: str) -> list[Manifest]:
    """Lets it read Helm's records there and, beside the runs, their workloads."""
    resources = [CONFIG_MAPS]
    if namespace == target.namespace:
        resources += [*WORKLOADS.values(), KUEUE_WORKLOADS, DEPLOYMENTS]
    rules = [rule(resource, "get", "list") for resource in resources]
    return _granted(target, "Role", {"namespace": namespace}, rules)


def _granted(target: Target, kind: str, where: dict[str, str], rules: list[Manifest]) -> list[Manifest]:
    if not target.environment.github:
        return []
    planner = {"apiGroup": RBAC, "kind": "User", "name": target.account_email("plan")}
    return granted(kind, {"name": f"{target.prefix}-plan", **where}, rules, planner)
