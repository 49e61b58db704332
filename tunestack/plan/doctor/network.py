"""Checks that an existing network has what the cluster needs, and that GKE may use a Shared VPC."""

import ipaddress
from collections.abc import Iterator
from typing import Any

from stacks.cloud import google_api
from stacks.config.environment import ExistingNetwork
from tunestack.plan.doctor.deploy import Deploy, named
from tunestack.plan.doctor.findings import Finding, failed_if

GRANTED_BY = {
    "roles/compute.networkUser": {"roles/compute.networkUser", "roles/editor", "roles/owner"},
    "roles/container.hostServiceAgentUser": {"roles/container.hostServiceAgentUser"},
}


def _paths(deploy: Deploy) -> tuple[ExistingNetwork, str, str]:
    network, target = deploy.environment.network, deploy.target
    assert network
    return network, network.path(target.project), network.subnet_path(target.project, target.region)


def subnet(deploy: Deploy) -> Iterator[Finding]:
    network, vpc, path = _paths(deploy)
    if not (found := deploy.find("compute", path)):
        fix = "correct network.subnet, or network.project"
        yield Finding("subnet", "failed", f"{path} doesn't exist", fix)
        return
    if not found["network"].endswith(vpc):
        message = f"{network.subnet} is in the network {found['network'].rpartition('/')[2]}"
        yield Finding("subnet", "failed", message, "correct network.name")
        return
    ranges = {each["rangeName"]: each["ipCidrRange"] for each in found.get("secondaryIpRanges", ())}
    for key, name in (("pods_range", network.pods_range), ("services_range", network.services_range)):
        if name and name not in ranges:
            fix = f"correct network.{key}: it has {', '.join(ranges) or 'none'}"
            yield Finding("subnet", "failed", f"{network.subnet} has no secondary range {name}", fix)
    if network.pods_range in ranges:
        # A node takes a /24 of it on Standard, and at least a /26 on Autopilot. One node is the system's.
        each = 64 if deploy.environment.autopilot else 256
        nodes = ipaddress.ip_network(ranges[network.pods_range]).num_addresses // each - 1
        most = sum(pool.max_nodes for pool in deploy.environment.pools.values())
        message = f"{network.pods_range} has addresses for {max(0, nodes):,} nodes beside the system's"
        if larger := [run for run in deploy.pending() if run.compute.nodes > nodes]:
            fix = "name a larger range"
            yield Finding("subnet", "failed", f"{message}, too few for {named(larger)}", fix)
        else:
            message += f", and the pools can have {most:,}"
            yield Finding("subnet", "passed" if nodes >= most else "warning", message)
    if not found.get("privateIpGoogleAccess"):
        fix = "have it turned on, since the nodes have no public address"
        yield Finding("subnet", "warning", f"{network.subnet} has no Private Google Access", fix)


def nat(deploy: Deploy) -> Iterator[Finding]:
    network, vpc, path = _paths(deploy)
    routers = google_api.listed("compute", f"{path.partition('/subnetworks/')[0]}/routers", "items")
    gateways = (nat for each in routers if each["network"].endswith(vpc) for nat in each.get("nats", ()))
    for gateway in gateways:
        listed = any(each["name"].endswith(path) for each in gateway.get("subnetworks", ()))
        covers = listed or gateway.get("sourceSubnetworkIpRangesToNat", "").startswith("ALL_SUBNETWORKS")
        if covers and gateway.get("type") != "PRIVATE":
            yield Finding("NAT", "passed", f"{gateway['name']} serves {network.subnet}")
            return
    fix = "without another way out, nodes can reach neither the hub nor the operators' images"
    yield Finding("NAT", "warning", f"no Cloud NAT serves {network.subnet}", fix)


def attachment(deploy: Deploy) -> Iterator[Finding]:
    (network, vpc, _), project = _paths(deploy), deploy.target.project
    if deploy.get("compute", f"projects/{project}/getXpnHost").get("name") == network.project:
        yield Finding("Shared VPC", "passed", f"{project} is attached to {network.project}")
    else:
        command = (
            f"gcloud compute shared-vpc associated-projects add {project} --host-project {network.project}"
        )
        fix = f"run `{command}`"
        yield Finding("Shared VPC", "failed", f"{project} isn't attached to {network.project}", fix)
    if deploy.environment.nfs and (found := deploy.find("compute", vpc)):
        if any(peering["network"].endswith("/servicenetworking") for peering in found.get("peerings", ())):
            message = f"{network.name} has private services access, for Filestore"
            yield Finding("Shared VPC", "passed", message)
        else:
            message = f"{network.name} has no private services access, which Filestore needs"
            yield Finding("Shared VPC", "failed", message, "have it set up, or remove nfs")


def grants(deploy: Deploy) -> Iterator[Finding]:
    network, _, path = _paths(deploy)
    number = deploy.get("cloudresourcemanager", f"projects/{deploy.target.project}")["projectNumber"]
    gke = f"service-{number}@container-engine-robot.iam.gserviceaccount.com"
    services = f"{number}@cloudservices.gserviceaccount.com"
    on_subnet = google_api.call(
        "GET", "compute", f"{path}/getIamPolicy", params={"optionsRequestedPolicyVersion": 3}
    )
    options = {"options": {"requestedPolicyVersion": 3}}
    on_host = google_api.call(
        "POST", "cloudresourcemanager", f"projects/{network.project}:getIamPolicy", json=options
    )
    for account, role, where, policies in (
        (gke, "roles/compute.networkUser", path, (on_subnet, on_host)),
        (services, "roles/compute.networkUser", path, (on_subnet, on_host)),
        (gke, "roles/container.hostServiceAgentUser", f"the project {network.project}", (on_host,)),
    ):
        bindings = [binding for policy in policies for binding in policy.get("bindings", ())]
        yield _grant(deploy, account, role, where, bindings)


def _grant(deploy: Deploy, account: str, role: str, where: str, bindings: list[dict[str, Any]]) -> Finding:
    own = [each for each in bindings if f"serviceAccount:{account}" in each.get("members", ())]
    if any(each["role"] in GRANTED_BY[role] and "condition" not in each for each in own):
        return Finding("grants", "passed", f"{account} has {role}")
    by_own = any(each["role"] in GRANTED_BY[role] or not each["role"].startswith("roles/") for each in own)
    members = [member for each in bindings if each["role"] == role for member in each.get("members", ())]
    if by_own or any(member.startswith(("group:", "principalSet:")) for member in members):
        message = f"{account} may have {role} by a group, a condition or a custom role"
        return Finding("grants", "unknown", message)
    fix = "have the network's owner grant it; one that is inherited from a folder can't be seen from here"
    status = failed_if(not deploy.stands("cluster"))
    return Finding("grants", status, f"{account} lacks {role} on {where}", fix)
