"""Works out which deployed runs and servers a change would interrupt, and which it leaves alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from stacks.cloud.kubernetes_api import Cluster
from stacks.workloads import keys
from stacks.workloads.placement import POOL_LABEL
from trainer.supervisor import objects
from tunestack.plan.review.servers import ServerChange
from tunestack.terraform import Plan, StackFolder

_NODE_SETTINGS = "node_config", "node_locations"


@dataclass(frozen=True)
class DeployedRun:
    """A deployed run, as the workloads stack keeps it in Terraform's state."""

    release: str
    run: str
    attempt: int
    pool: str

    @classmethod
    def among(cls, resources: Iterable[Mapping[str, Any]]) -> list[DeployedRun]:
        """Finds the runs in a plan's resource attributes. The state wraps each value with its type."""
        triggers = [attributes.get("triggers_replace") or {} for attributes in resources]
        facts = [trigger.get("value", trigger) for trigger in triggers]
        return [cls(f["release"], f["run"], f["attempt"], f["pool"]) for f in facts if "release" in f]


def healthy(cluster: Cluster, stack: StackFolder, states: Mapping[str, str]) -> dict[str, int]:
    """Returns, by its settings, the attempt of each run that is finished, or active and able to start.

    The first release's workloads don't state theirs, so those go by their name, and by the state's attempt.
    """
    pods = cluster.listed(objects.PODS, objects.RUN_LABEL, needed=False)
    failing = {pod["metadata"]["labels"][objects.RUN_LABEL] for pod in pods if objects.refused_start(pod)}
    if not pods:  # A reviewer may not list them, and goes by the supervisor's word.
        failing = {name for name, used in cluster.usages().items() if used.refused}
    found = {}
    for _, workload in cluster.run_workloads():
        name = workload["metadata"]["name"]
        if states.get(name) in ("active", "finished") and name not in failing:
            found[name] = objects.revision(workload)
    earlier = DeployedRun.among(stack.resources().values()) if None in found.values() else []
    by_name = {run.release: run.attempt for run in earlier if run.release in found and not found[run.release]}
    return by_name | dict(filter(None, found.values()))


def restated(plan: Plan) -> dict[str, str]:
    """Returns the stored keys of the first release's runs, if today's differ only in attempt or pool.

    A run's record holds those two by themselves, so their keys are no reason to replace it.
    """
    created = {change.address for change in plan.changes if change.action == "create"}
    found = {}
    for change in plan.changes:
        if change.action == "update" and change.address.replace(".revision_", ".settings_") in created:
            old, new = (keys.decode(each.get("input")) for each in (change.before, change.after))
            changed = {key for key in old | new if old.get(key) != new.get(key)}
            if changed <= {"compute.attempt", "compute.pool"}:
                found[change.before["triggers_replace"]["release"]] = change.before["input"]
    return found


def interrupted(plans: Mapping[str, Plan], states: Mapping[str, str]) -> dict[str, str]:
    """Returns each active run, and each server, that applying these plans would stop, with the cause.

    A server that is removed is left out, since that is what was asked for.
    """
    causes: dict[str, str] = {}
    deployed = DeployedRun.among(change.before for change in plans["workloads"].resources)
    active = [run for run in deployed if states.get(run.release) == "active"]
    pools = {run.run: run.pool for run in active} | {
        each.name: each.before["pool"]
        for each in ServerChange.among(plans["workloads"].resources)
        if each.before.get("replicas") and each.after.get("replicas")
    }
    for part, plan in plans.items():
        for change in plan.changes:
            name, affected, what = change.before.get("name"), [], ""
            uninstalls = change.type == "helm_release" and change.destroys
            if change.type == "google_container_node_pool" and change.before:
                # GKE makes new nodes for what Terraform calls an update of their configuration.
                moved = any(change.before[key] != change.after.get(key) for key in _NODE_SETTINGS)
                if change.destroys or moved:
                    # A pool with several capacities has a node pool for each.
                    labels = (change.before["node_config"] or [{}])[0].get("labels") or {}
                    pool = labels.get(POOL_LABEL, name)
                    affected = [each for each in pools if pools[each] == pool]
                    what = f"the nodes of {name} go"
            elif change.type == "google_container_cluster" and change.destroys:
                affected, what = list(pools), "the cluster is replaced"
            elif uninstalls and part == "workloads":  # An operator stays for as long as a run uses it.
                affected = [run.run for run in active if run.release == name]
                what = "it is replaced" if change.action == "replace" else "it is no longer in the workspace"
            causes = dict.fromkeys(affected, what) | causes  # An earlier stack's is the root.
    return causes
