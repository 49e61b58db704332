"""Decides which nodes a pod goes to, and how much of a node it asks for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stacks.config.catalog import Machine
from stacks.config.environment import SYSTEM_POOL
from stacks.config.pool import DEFAULT_DISK_GB, Pool
from stacks.config.target import Target

GPU = "nvidia.com/gpu"
POOL_LABEL = "tunestack.dev/pool"  # also the key of the taint that keeps other pods off a pool
CLASS_LABEL = "cloud.google.com/compute-class"
QUEUED_TAINT = "cloud.google.com/gke-queued"
ZONE_LABEL = "topology.kubernetes.io/zone"
LOCAL_SSD_GIB = 375

# GKE keeps back a share of each further slice of a node: (the slice's size, the share).
RESERVED_CPUS = ((1, 0.06), (1, 0.01), (2, 0.005), (math.inf, 0.0025))
RESERVED_MEMORY = ((4, 0.25), (4, 0.2), (8, 0.1), (112, 0.06), (math.inf, 0.02))
AGENT_CPUS = 0.9  # what GKE's agents on each node ask for, with the bucket's sidecar
GPU_AGENT_CPUS = 0.5  # and beside a GPU, the driver's installer, the device plugin and DCGM's exporter
STREAMING = 1.04  # Image streaming adds a twenty-fifth to the memory that is kept back.
EVICTION_GIB = 0.1  # The kubelet keeps this free as well.
AGENT_GIB, GPU_AGENT_GIB = 2, 0.5  # our allowance for the same agents; Google publishes no total
USABLE = 0.97  # of nominal memory and disk, after the kernel and the file system


@dataclass(frozen=True)
class NodeResources:
    """The CPUs, memory and disk that the trainer's container can have of one node."""

    cpus: float
    memory_gib: float
    disk_gib: float | None
    """None where the environment doesn't say."""


@dataclass(frozen=True)
class Placement:
    """Where a pod is scheduled, and how much of its node it asks for."""

    node_selector: dict[str, str]
    tolerations: list[dict[str, str]]
    resources: dict[str, Any]
    cpus: float
    shm: str
    """The size of /dev/shm, which counts against the pod's memory only as it fills."""


def placement(target: Target, pool_name: str, *, gpus: int, cpus: float | None = None) -> Placement:
    """Places a training pod, with the share of a node that its GPUs, or else its CPUs, make up."""
    node, free = target.environment.node(pool_name), room(target, pool_name)
    share = gpus / node.gpus if gpus else min(1, (cpus or free.cpus) / free.cpus)
    disk = None if free.disk_gib is None else free.disk_gib * share
    asked = NodeResources(min(cpus or free.cpus * share, free.cpus), free.memory_gib * share, disk)
    return placed_on(target, pool_name, asked, gpus)


def placed_on(target: Target, pool_name: str, asked: NodeResources, gpus: int) -> Placement:
    return _placed(*_nodes(target, pool_name), asked, gpus)


def light_placement(target: Target, pool_name: str) -> Placement:
    """Places a pod that only starts or prepares a run. On GKE it stays off the pool's costly nodes."""
    if not target.on_gke:
        free = room(target, pool_name)
        asked = NodeResources(min(0.25, free.cpus / 2), 1, None)
        return placed_on(target, pool_name, asked, 0)
    selector = {} if target.environment.autopilot else {POOL_LABEL: SYSTEM_POOL}
    return _placed(selector, [], NodeResources(0.5, 2, 2), 0)


def room(target: Target, pool_name: str) -> NodeResources:
    """Returns a node's resources, less what GKE reserves and what its agents and the sidecar ask for."""
    pool, node = target.environment.pools[pool_name], target.environment.node(pool_name)
    machine = node.machine
    if machine is None:
        return NodeResources(node.cpus, node.memory_gb, pool.disk_gb)
    agents = AGENT_CPUS + (GPU_AGENT_CPUS if machine.gpus else 0)
    cpus = math.floor(machine.cpus - _reserved(machine.cpus, RESERVED_CPUS) - agents)
    kept = _reserved(machine.memory_gb, RESERVED_MEMORY) * STREAMING + EVICTION_GIB
    memory = machine.memory_gb * USABLE - kept - AGENT_GIB - (GPU_AGENT_GIB if machine.gpus else 0)
    if not target.environment.autopilot:
        return NodeResources(cpus, memory, _allocatable_disk(machine, pool) - 10)
    # Autopilot caps the whole pod, and its sidecar is bigger there, because its requests are its limits.
    most_cpus, most_memory = machine.autopilot or (math.inf, math.inf)
    disk = (machine.autopilot_disk_gb or _allocatable_disk(machine, pool)) - 10
    return NodeResources(min(cpus, most_cpus) - 1, min(memory, most_memory) - 4, disk)


def pool_labels(target: Target, pool_name: str) -> dict[str, str]:
    """Returns the labels of a pool's nodes on GKE Standard, which are also their taints."""
    falls_back = target.environment.pools[pool_name].falls_back
    return {POOL_LABEL: pool_name} | ({CLASS_LABEL: target.queue(pool_name)} if falls_back else {})


def tolerations(taints: Iterable[str]) -> list[dict[str, str]]:
    return [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]


def cpu_quantity(millicores: int) -> str:
    return f"{millicores}m" if millicores % 1000 else str(millicores // 1000)


def _reserved(size: float, slices: tuple[tuple[float, float], ...]) -> float:
    total = 0.0
    for width, share in slices:
        total += min(size, width) * share
        size = max(0, size - width)
    return total


def _allocatable_disk(machine: Machine, pool: Pool) -> float:
    if machine.local_ssds:
        size = machine.local_ssds * LOCAL_SSD_GIB
        return size * USABLE * 0.9 - min(25 + 25 * machine.local_ssds, 100)
    size = pool.disk_gb or DEFAULT_DISK_GB
    return size * USABLE * 0.9 - min(size * 0.5, size * 0.35 + 6, 100)


def _nodes(target: Target, pool_name: str) -> tuple[dict[str, str], list[str]]:
    """Returns the labels of a pool's nodes, and the keys of their taints."""
    pool, node = target.environment.pools[pool_name], target.environment.node(pool_name)
    taints = [GPU] if node.gpu else []
    if pool.needs_queue:
        taints.append(QUEUED_TAINT)
    if node.machine is None:
        return pool.node_selector, taints
    flex = {"cloud.google.com/gke-flex-start": "true"} if pool.capacity == "flex-start" else {}
    if not target.environment.autopilot:
        labels = pool_labels(target, pool_name)
        return labels | flex, [*taints, *labels]
    if pool.falls_back:  # The class names the machine, and GKE refuses its other selectors beside it.
        spot = ["cloud.google.com/gke-spot"] if "spot" in pool.capacities else []
        return {CLASS_LABEL: target.queue(pool_name)}, [*taints, *spot]
    if node.gpu:
        google = {"gke-accelerator": node.gpu.label, "gke-gpu-driver-version": "latest"}
    else:
        google = {"compute-class": "Performance", "machine-family": node.machine.family}
    if pool.capacity == "spot":
        google["gke-spot"] = "true"
    elif pool.reservation:
        google |= {"reservation-name": pool.reservation, "reservation-affinity": "specific"}
    selector = {f"cloud.google.com/{key}": value for key, value in google.items()} | flex
    if pool.zones:
        selector[ZONE_LABEL] = pool.zones[0]
    return selector, taints


def _placed(selector: dict[str, str], taints: list[str], asked: NodeResources, gpus: int) -> Placement:
    millicores = max(1, math.floor(round(asked.cpus * 1000, 3)))
    # Only memory is limited: a CPU limit throttles the data loader, and a disk limit evicts the pod.
    limits = {"memory": _bytes(asked.memory_gib)} | ({GPU: str(gpus)} if gpus else {})
    requests = {"cpu": cpu_quantity(millicores)} | limits
    if asked.disk_gib:
        requests["ephemeral-storage"] = _bytes(asked.disk_gib)
    return Placement(
        node_selector=dict(selector),
        tolerations=tolerations(taints),
        resources={"requests": requests, "limits": limits},
        cpus=millicores / 1000,
        shm=_bytes(asked.memory_gib / 2),
    )


def _bytes(gib: float) -> str:
    """Returns the size as a quantity: rounded down, and spelled as the API server spells it back."""
    count = math.floor(gib) * 1024 if gib >= 8 else max(1, math.floor(gib * 1024))
    for unit in ("Mi", "Gi"):
        if count % 1024:
            return f"{count}{unit}"
        count //= 1024
    return f"{count}Ti"
