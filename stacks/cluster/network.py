"""Creates the environment's own VPC, its NAT, and the firewall rule for the operators' webhooks."""

from cdktf_cdktf_provider_google.compute_firewall import ComputeFirewall, ComputeFirewallAllow
from cdktf_cdktf_provider_google.compute_network import ComputeNetwork
from cdktf_cdktf_provider_google.compute_router import ComputeRouter
from cdktf_cdktf_provider_google.compute_router_nat import ComputeRouterNat
from cdktf_cdktf_provider_google.compute_subnetwork import (
    ComputeSubnetwork,
    ComputeSubnetworkSecondaryIpRange,
)
from constructs import Construct

from stacks.cluster.stack import Dependencies, Stack, waive

NODES = "10.0.0.0/20"
SECONDARY_RANGES = {"pods": "10.16.0.0/12", "services": "10.1.0.0/20"}
CONTROL_PLANE = "172.16.0.0/28"
# The operators' webhooks, and Kueue's visibility API, without which no namespace can be deleted.
WEBHOOK_PORTS = ["9443", "8082"]


class Network(Construct):
    """The environment's own VPC, with its subnet and router."""

    def __init__(self, stack: Stack, *, after: Dependencies) -> None:
        super().__init__(stack, "network")
        target = stack.target
        self.vpc = ComputeNetwork(
            self, "vpc", name=target.prefix, auto_create_subnetworks=False, depends_on=after
        )
        self.subnet = ComputeSubnetwork(
            self,
            "nodes",
            name=target.prefix,
            network=self.vpc.id,
            ip_cidr_range=NODES,
            private_ip_google_access=True,
            secondary_ip_range=[
                ComputeSubnetworkSecondaryIpRange(range_name=name, ip_cidr_range=addresses)
                for name, addresses in SECONDARY_RANGES.items()
            ],
        )
        waive(
            self.subnet, CKV_GCP_26="Flow logs are billed, and would only record ranks talking to each other"
        )


class Gateways(Construct):
    """The VPC's NAT, to download models, and the rule that lets the control plane reach the webhooks."""

    def __init__(self, stack: Stack, node_account: str) -> None:
        super().__init__(stack, "gateway")
        target = stack.target
        router = ComputeRouter(self, "router", name=target.prefix, network=target.prefix)
        self.nat = ComputeRouterNat(
            self,
            "nat",
            name=target.prefix,
            router=router.name,
            nat_ip_allocate_option="AUTO_ONLY",
            source_subnetwork_ip_ranges_to_nat="ALL_SUBNETWORKS_ALL_IP_RANGES",
            # The hub's client opens more connections to one host than the 64 ports that a node gets.
            enable_dynamic_port_allocation=True,
            enable_endpoint_independent_mapping=False,
        )
        ComputeFirewall(
            self,
            "webhooks",
            name=f"{target.prefix}-webhooks",
            network=target.prefix,
            source_ranges=[CONTROL_PLANE],
            target_service_accounts=[node_account],
            allow=[ComputeFirewallAllow(protocol="tcp", ports=WEBHOOK_PORTS)],
        )
