"""Checks each quota against the most that the pools can ask for, and against what runs and servers need."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from stacks.cloud import google_api
from stacks.cloud.errors import CloudError
from stacks.config.catalog import Capacity
from stacks.config.pool import DEFAULT_DISK_GB
from stacks.workloads.placement import LOCAL_SSD_GIB
from tunestack.plan.doctor.deploy import Deploy
from tunestack.plan.doctor.findings import Finding, unknown

# By machine family. Those that come with their GPUs need no quota for CPUs.
CPU_METRICS = {"n1": "CPUS", "c3": "C3_CPUS", "c4": "C4_CPUS"}
DISK_METRICS = {"pd-balanced": "SSD_TOTAL_GB", "hyperdisk-balanced": "HDB_TOTAL_GB"}
LOCAL_SSD = "LOCAL_SSD_TOTAL_GB"
WORLDWIDE = ("CPUS_ALL_REGIONS", "GPUS_ALL_REGIONS")
# Not every project has these, and one that Compute doesn't list sets no limit that we could check.
OPTIONAL = (*WORLDWIDE, "HDB_TOTAL_GB", LOCAL_SSD, "PREEMPTIBLE_CPUS", "PREEMPTIBLE_LOCAL_SSD_GB")
AUTOPILOT_DISK_GB = 100  # the least boot disk there
AUTOPILOT_DISK_MARGIN = 1.05  # what is added to a larger one
SYSTEM_NODE = {"CPUS": 2, "CPUS_ALL_REGIONS": 2, "SSD_TOTAL_GB": 50, "INSTANCES": 1}  # on Standard


@dataclass(frozen=True)
class Quota:
    """One of a Google Cloud project's quotas, with its limit."""

    metric: str
    limit: float
    usage: float = 0
    """How much is in use; 0 if it came from Cloud Quotas, which doesn't say."""


@dataclass(frozen=True)
class Need:
    """The nodes that a run needs, or a server together with the others on its pool."""

    name: str
    pool: str
    nodes: int


def quotas(deploy: Deploy) -> Iterator[Finding]:
    pools = deploy.environment.pools
    limits = QuotaReader(deploy)
    # What one node takes of each quota, for each pool and each of its capacities.
    takes = {
        name: {capacity: dict(limits.of_node(name, capacity)) for capacity in pool.capacities}
        for name, pool in pools.items()
    }

    def beside(quota: Quota) -> int:
        return 0 if deploy.environment.autopilot else SYSTEM_NODE.get(quota.metric, 0)

    def exceeded(need: Need, node: dict[Quota, int]) -> list[Quota]:
        return [quota for quota, each in node.items() if each * need.nodes + beside(quota) > quota.limit]

    needs = [Need(each.run.name, each.pool, each.compute.nodes) for each in deploy.pending()]
    needs += [Need(each.name, each.pool.name, len(each.pool.nodes)) for each in deploy.servers]
    stopped = [need for need in needs if all(exceeded(need, node) for node in takes[need.pool].values())]
    for quota in dict.fromkeys(q for nodes in takes.values() for node in nodes.values() for q in node):
        each = {name: max(node.get(quota, 0) for node in nodes.values()) for name, nodes in takes.items()}
        most = beside(quota) + sum(each[name] * pool.max_nodes for name, pool in pools.items())
        where = "" if quota.metric in WORLDWIDE else f" in {deploy.target.region}"
        limit = "unlimited" if quota.limit == math.inf else f"{quota.limit:,.0f}"
        has = f"{quota.metric}{where} is {limit}"
        fix = f"ask for more at https://console.cloud.google.com/iam-admin/quotas?project={deploy.target.project}"
        if blocked := [r for r in stopped if any(quota in exceeded(r, n) for n in takes[r.pool].values())]:
            least = beside(quota) + max(each[need.pool] * need.nodes for need in blocked)
            names = ", ".join(dict.fromkeys(need.name for need in blocked))
            yield Finding("quota", "failed", f"{has}, and {names} needs {least:,}", fix)
        elif most > quota.limit:
            yield Finding(
                "quota", "warning", f"{has}, and the pools can ask for {most:,}", f"{fix}, or lower max_nodes"
            )
        elif most > quota.limit - quota.usage:
            message = f"{has} with {quota.usage:,.0f} in use, and the pools can ask for {most:,}"
            yield Finding("quota", "warning", message, "unless they are what uses it, runs may wait")
        else:
            yield Finding("quota", "passed", f"{has}, and the pools can ask for {most:,}")
    yield from limits.unknown.values()


class QuotaReader:
    """A finder of the project's quotas that one node of a pool draws on, and of how much it takes."""

    def __init__(self, deploy: Deploy) -> None:
        self.deploy, target = deploy, deploy.target
        paths = (f"projects/{target.project}", f"projects/{target.project}/regions/{target.region}")
        listed = [quota for path in paths for quota in deploy.get("compute", path).get("quotas", ())]
        self.listed = {
            q["metric"]: Quota(q["metric"], _limit(q.get("limit", 0)), q.get("usage", 0)) for q in listed
        }
        self.unknown: dict[str, Finding] = {}

    def of_node(self, pool_name: str, capacity: Capacity) -> Iterator[tuple[Quota, int]]:
        environment = self.deploy.environment
        pool, node = environment.pools[pool_name], environment.node(pool_name)
        machine = pool.machine_type()
        disk_gb = pool.disk_gb or DEFAULT_DISK_GB
        if environment.autopilot:  # Its autoscaler sizes the disk for what the pod asks.
            disk_gb = AUTOPILOT_DISK_GB if machine.local_ssds else math.ceil(disk_gb * AUTOPILOT_DISK_MARGIN)
        takes = [(DISK_METRICS[machine.boot_disk], disk_gb)]
        if capacity != "reservation":  # which has drawn on these already
            preemptible = capacity in ("spot", "flex-start")
            takes.append(("INSTANCES", 1))
            if node.gpu:
                metric = f"{node.gpu.quota}_GPUS"
                metric = self._preemptible(f"PREEMPTIBLE_{metric}", metric) if preemptible else metric
                takes += [(metric, node.gpus), ("GPUS_ALL_REGIONS", node.gpus)]
            if machine.local_ssds:
                metric = self._local_ssd(machine.family)
                metric = self._preemptible("PREEMPTIBLE_LOCAL_SSD_GB", metric) if preemptible else metric
                takes.append((metric, machine.local_ssds * LOCAL_SSD_GIB))
            if metric := CPU_METRICS.get(machine.family, ""):
                metric = self._preemptible("PREEMPTIBLE_CPUS", metric) if preemptible else metric
                takes += [(metric, machine.cpus), ("CPUS_ALL_REGIONS", machine.cpus)]
        for metric, amount in takes:
            if quota := self._find(metric):
                yield quota, amount

    def _local_ssd(self, family: str) -> str:
        """Returns the family's own metric if the project has been moved to those, and else the older one."""
        metric = f"{family.upper()}_{LOCAL_SSD}"
        with suppress(CloudError):
            return self.deploy.once(metric, lambda: self._from_cloud_quotas(metric)).metric
        return LOCAL_SSD

    def _preemptible(self, metric: str, ordinary: str) -> str:
        """Returns the metric that Spot nodes draw on: the ordinary one, without a preemptible quota."""
        quota = self._find(metric)
        return metric if metric in self.unknown or (quota and quota.limit) else ordinary

    def _find(self, metric: str) -> Quota | None:
        if metric in self.listed or metric in OPTIONAL:
            return self.listed.get(metric)
        try:
            return self.deploy.once(metric, lambda: self._from_cloud_quotas(metric))
        except CloudError as error:
            self.unknown[metric] = Finding("quota", "unknown", f"{metric}: {unknown('quota', error).message}")
            return None

    def _from_cloud_quotas(self, metric: str) -> Quota:
        target, (family, _, unit) = self.deploy.target, metric.rpartition("_")
        id, wanted = metric.replace("_", "-"), {"region": target.region}
        if unit == "GPUS" and not metric.startswith("PREEMPTIBLE"):
            id, wanted = "GPUS-PER-GPU-FAMILY", wanted | {"gpu_family": family}
        elif metric.endswith(LOCAL_SSD):
            id, wanted = "LOCAL-SSD-TOTAL-GB-PER-VM-FAMILY", wanted | {"vm_family": metric.partition("_")[0]}
        elif unit == "CPUS":
            id, wanted = "CPUS-PER-VM-FAMILY", wanted | {"vm_family": family}
        service = f"projects/{target.project}/locations/global/services/compute.googleapis.com"
        info = google_api.call(
            "GET",
            "cloudquotas",
            f"{service}/quotaInfos/{id}-per-project-region",
            headers={"x-goog-user-project": target.project},  # It refuses a person's credentials without.
        )
        for case in info.get("dimensionsInfos", ()):  # the most specific first
            here = target.region in case.get("applicableLocations", [target.region])
            if here and case.get("dimensions", {}).items() <= wanted.items():
                return Quota(metric, _limit(int(case.get("details", {}).get("value", 0))))
        raise CloudError(f"Cloud Quotas has no value for {target.region}")


def _limit(value: float) -> float:
    return math.inf if value < 0 else value
