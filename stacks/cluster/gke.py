"""Defines the cluster stack: GKE, and all that is billed or granted only while the cluster exists."""

from pathlib import Path
from typing import Any

from cdktf_cdktf_provider_google.container_cluster import ContainerCluster
from constructs import Construct

from stacks.cluster import steps
from stacks.cluster.identity import NodeAccount, ServerIdentity, TrainerIdentity
from stacks.cluster.network import CONTROL_PLANE, Gateways
from stacks.cluster.node_pools import NodePools, hardened
from stacks.cluster.stack import Dependencies, Stack, waive
from stacks.config.purpose import Purpose
from stacks.config.target import Target


class ClusterStack(Stack):
    """The stack of the GKE cluster, and of all that is billed or granted only while it exists."""

    def __init__(self, scope: Construct, target: Target, root: Path, purpose: Purpose) -> None:
        super().__init__(scope, "cluster", target, root, purpose)
        self.use_google()
        nodes = NodeAccount(self)
        after = list(nodes.grants)
        if not target.environment.network:
            after.append(Gateways(self, nodes.email).nat)
        cluster = Gke(self, nodes.email, after=after).cluster
        if not target.environment.autopilot:
            NodePools(self, cluster, nodes.email)
        TrainerIdentity(self, cluster)
        if target.environment.serve:
            ServerIdentity(self, cluster)
        guard = steps.on_destroy(self, "guard", "before_deleting_cluster", self.resources())
        guard.add_override(
            "lifecycle.replace_triggered_by", [f"google_container_cluster.{cluster.friendly_unique_id}.id"]
        )


class Gke(Construct):
    """The GKE cluster itself, in Standard or Autopilot mode."""

    def __init__(self, stack: Stack, node_account: str, *, after: Dependencies) -> None:
        super().__init__(stack, "gke")
        target = stack.target
        mode = _autopilot(node_account) if target.environment.autopilot else _standard(target, node_account)
        has_trainer = "kubeflow-trainer" in target.environment.operators
        # Unless it is told otherwise, GKE allows both. Trainer's chart lets `system:authenticated` read the
        # ConfigMap with its version, and has no switch for that. IAM still decides who reaches the cluster.
        bindings = {
            "enable_insecure_binding_system_authenticated": has_trainer,
            "enable_insecure_binding_system_unauthenticated": False,
        }
        self.cluster = ContainerCluster(
            self,
            "cluster",
            name=target.prefix,
            location=target.region,
            resource_labels=target.labels,
            deletion_protection=target.environment.protect,
            release_channel={"channel": "REGULAR"},
            # No outside address may reach the control plane's IP. People and CI come in by its DNS name,
            # where IAM decides.
            master_authorized_networks_config={"gcp_public_cidrs_access_enabled": False},
            control_plane_endpoints_config={"dns_endpoint_config": {"allow_external_traffic": True}},
            master_auth={"client_certificate_config": {"issue_client_certificate": False}},
            rbac_binding_config=bindings,
            secret_manager_config={"enabled": True},
            cost_management_config={"enabled": True},
            monitoring_config={
                "enable_components": ["SYSTEM_COMPONENTS", "DCGM"],
                "managed_prometheus": {"enabled": True},
            },
            depends_on=after,
            **_network(target),
            **mode,
        )
        always_on = {"CKV_GCP_69": "Autopilot always runs the metadata server, and takes no setting for it"}
        waive(
            self.cluster,
            CKV_GCP_12="Dataplane V2 enforces network policies itself, and refuses this setting",
            CKV_GCP_61="It only adds to flow logs, which are off",
            CKV_GCP_65="Access is by IAM; groups would need a Google Workspace domain",
            CKV_GCP_66="Users run their own images, which nobody attests",
            **(always_on if target.environment.autopilot else {}),
        )


def _network(target: Target) -> dict[str, Any]:
    if theirs := target.environment.network:
        # With no range of its own, the control plane takes an address of the subnet, and GKE makes no other.
        network, subnet = theirs.path(target.project), theirs.subnet_path(target.project, target.region)
        pods, services, control_plane = theirs.pods_range, theirs.services_range, None
    else:
        network = subnet = target.prefix
        pods, services, control_plane = "pods", "services", CONTROL_PLANE
    return {
        "network": network,
        "subnetwork": subnet,
        "ip_allocation_policy": {
            "cluster_secondary_range_name": pods,
            "services_secondary_range_name": services,
        },
        "private_cluster_config": {"enable_private_nodes": True, "master_ipv4_cidr_block": control_plane},
    }


def _autopilot(node_account: str) -> dict[str, Any]:
    """Returns Autopilot's few settings; most of what Standard must ask for is always on there."""
    # That is Dataplane V2, shielded nodes, Workload Identity, image streaming and GCS FUSE.
    defaults = {"service_account": node_account, "oauth_scopes": hardened(node_account)["oauth_scopes"]}
    return {"enable_autopilot": True, "cluster_autoscaling": {"auto_provisioning_defaults": defaults}}


def _standard(target: Target, node_account: str) -> dict[str, Any]:
    return {
        "node_locations": [target.zone],
        "datapath_provider": "ADVANCED_DATAPATH",
        "enable_shielded_nodes": True,
        "workload_identity_config": {"workload_pool": f"{target.project}.svc.id.goog"},
        "addons_config": {"gcs_fuse_csi_driver_config": {"enabled": True}},
        "cluster_autoscaling": {"autoscaling_profile": "OPTIMIZE_UTILIZATION"},  # Idle GPUs go sooner.
        # GKE insists on a first pool. Once that is gone, `node_config` reads back as another pool's.
        "initial_node_count": 1,
        "remove_default_node_pool": True,
        "node_config": hardened(node_account),
        "lifecycle": {"ignore_changes": ["node_config"]},
    }
