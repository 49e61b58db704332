"""Builds the ComputeClass by which GKE tries a pool's several capacities in turn."""

from stacks.config.catalog import Capacity
from stacks.config.pool import DEFAULT_DISK_GB
from stacks.config.target import Target
from stacks.workloads.workload import Manifest, kubernetes_object

API_VERSION = "cloud.google.com/v1"


def compute_classes(target: Target) -> list[Manifest]:
    """Returns classes without `activeMigration`, which would evict a run for a better capacity."""
    classes = []
    for name, pool in target.environment.pools.items():
        if pool.falls_back:
            spec = {
                "priorities": [_priority(target, name, capacity) for capacity in pool.capacities],
                "nodePoolAutoCreation": {"enabled": target.environment.autopilot},
                "whenUnsatisfiable": "DoNotScaleUp",
            }
            classes.append(kubernetes_object(API_VERSION, "ComputeClass", target.queue(name), spec=spec))
    return classes


def _priority(target: Target, name: str, capacity: Capacity) -> Manifest:
    """Returns one capacity's rule. All name the same machine, so that a pod fits whichever it gets."""
    pool, node = target.environment.pools[name], target.environment.node(name)
    if not target.environment.autopilot:
        return {"nodepools": [pool.node_pools(name)[capacity]]}
    machine = pool.machine_type()
    rule: Manifest = {"machineType": machine.name, "spot": capacity == "spot"}
    if node.gpu:
        rule["gpu"] = {"type": node.gpu.label, "count": node.gpus, "driverVersion": "latest"}
    if machine.local_ssds:
        rule["storage"] = {"localSSDCount": machine.local_ssds}
    else:
        rule["storage"] = {"bootDiskType": machine.boot_disk, "bootDiskSize": pool.disk_gb or DEFAULT_DISK_GB}
    if capacity == "flex-start":
        rule["flexStart"] = {"enabled": True}
    if capacity == "reservation":  # GKE refuses a location beside a reservation, which has its own zone.
        reserved = {"name": pool.reservation, "zones": list(pool.zones_in(target.region))}
        rule["reservations"] = {"affinity": "Specific", "specific": [reserved]}
    elif pool.zones:
        rule["location"] = {"zones": list(pool.zones)}
    return rule
