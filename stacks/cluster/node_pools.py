"""Creates the node pools of GKE Standard."""

from typing import Any

from cdktf_cdktf_provider_google.container_cluster import ContainerCluster
from cdktf_cdktf_provider_google.container_node_pool import (
    ContainerNodePool,
    ContainerNodePoolNodeConfigGuestAccelerator,
    ContainerNodePoolNodeConfigTaint,
)
from constructs import Construct

from stacks.cluster.stack import Stack, waive
from stacks.config.catalog import Capacity
from stacks.config.environment import SYSTEM_POOL
from stacks.config.pool import DEFAULT_DISK_GB, Pool
from stacks.config.target import Target
from stacks.workloads.placement import POOL_LABEL, pool_labels


def hardened(node_account: str) -> dict[str, Any]:
    """Returns the settings that every node has. IAM, not the scope, limits what the account may do."""
    return {
        "service_account": node_account,
        "oauth_scopes": ["https://www.googleapis.com/auth/cloud-platform"],
        "image_type": "COS_CONTAINERD",
        "shielded_instance_config": {"enable_secure_boot": True, "enable_integrity_monitoring": True},
        "workload_metadata_config": {"mode": "GKE_METADATA"},
    }


class NodePools(Construct):
    """The node pools of a GKE Standard cluster."""

    def __init__(self, stack: Stack, cluster: ContainerCluster, node_account: str) -> None:
        super().__init__(stack, "pool")
        target = stack.target

        def node_pool(
            name: str, node_config: dict[str, Any], pool: str, **settings: Any
        ) -> ContainerNodePool:
            shared = hardened(node_account) | {
                "labels": {POOL_LABEL: pool},
                "resource_labels": target.labels | {"pool": pool},
                "gcfs_config": {"enabled": True},
            }
            return ContainerNodePool(
                self,
                name,
                name=name,
                cluster=cluster.id,
                node_config=shared | node_config,
                # A replaced cluster keeps its id, so Terraform wouldn't see that its pools went with it.
                lifecycle={
                    "ignore_changes": ["initial_node_count"],
                    "replace_triggered_by": [f"google_container_cluster.{cluster.friendly_unique_id}.id"],
                },
                **settings,
            )

        system = node_pool(
            SYSTEM_POOL,
            {"machine_type": "e2-standard-2", "disk_type": "pd-balanced", "disk_size_gb": 50},
            pool=SYSTEM_POOL,
            initial_node_count=1,
            autoscaling={"total_min_node_count": 1, "total_max_node_count": _most_system_nodes(target)},
            management={"auto_repair": True, "auto_upgrade": True},
        )
        for name, pool in target.environment.pools.items():
            for own_name, capacity, queued in target.environment.node_pools(name):
                nodes = node_pool(
                    own_name,
                    _machine(target, name) | _capacity(pool, capacity),
                    pool=name,
                    node_locations=list(pool.zones_in(target.region)),
                    initial_node_count=0,
                    autoscaling={
                        "total_min_node_count": 0,
                        "total_max_node_count": pool.max_nodes,
                        "location_policy": "ANY",
                    },
                    management={"auto_repair": capacity != "flex-start", "auto_upgrade": True},
                    queued_provisioning={"enabled": True} if queued else None,
                    depends_on=[system],  # GKE taints GPU nodes only if the cluster has a pool without GPUs.
                )
                if capacity == "flex-start":
                    waive(nodes, CKV_GCP_9="GKE refuses automatic repair on a flex-start pool")


def _most_system_nodes(target: Target) -> int:
    """Allows a system node for each run, whose launcher or initializer may need one to itself."""
    environment, runs = target.environment, 0
    if {"mpi", "kubeflow-trainer"} & set(environment.operators):
        runs = sum(
            pool.max_nodes * (environment.node(name).gpus or 1) for name, pool in environment.pools.items()
        )
    return min(4 + runs, 1000)  # GKE's limit for a pool in one zone


def _machine(target: Target, name: str) -> dict[str, Any]:
    pool, node = target.environment.pools[name], target.environment.node(name)
    machine = pool.machine_type()
    labels = pool_labels(target, name)
    config: dict[str, Any] = {
        "labels": labels,
        "machine_type": machine.name,
        "disk_type": machine.boot_disk,
        "disk_size_gb": pool.disk_gb or DEFAULT_DISK_GB,
        "gvnic": {"enabled": True},
        # GKE adds the GPU taint itself, and refuses a second.
        "taint": [
            ContainerNodePoolNodeConfigTaint(key=key, value=value, effect="NO_SCHEDULE")
            for key, value in labels.items()
        ],
    }
    if machine.local_ssds:
        config["ephemeral_storage_local_ssd_config"] = {"local_ssd_count": machine.local_ssds}
    if node.gpu:
        config["guest_accelerator"] = [
            ContainerNodePoolNodeConfigGuestAccelerator(
                type=node.gpu.label,
                count=node.gpus,
                # The default driver can be older than the image's CUDA needs.
                gpu_driver_installation_config={"gpu_driver_version": "LATEST"},
            )
        ]
    return config


def _capacity(pool: Pool, capacity: Capacity) -> dict[str, Any]:
    match capacity:
        case "on-demand":
            return {}
        case "spot":
            return {"spot": True}
        case "flex-start":
            return {
                "flex_start": True,
                "reservation_affinity": {"consume_reservation_type": "NO_RESERVATION"},
            }
        case "reservation":
            affinity = {
                "consume_reservation_type": "SPECIFIC_RESERVATION",
                "key": "compute.googleapis.com/reservation-name",
                "values": [pool.reservation],
            }
            return {"reservation_affinity": affinity}
