"""Computes what an environment costs a month while no run is active, from the resources in its plans."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from stacks.config.catalog import CLUSTER_USD, FILESTORE_USD, NAT_USD, SYSTEM_NODE_USD
from stacks.config.environment import SYSTEM_POOL
from tunestack.terraform import ResourceChange


def idle_cents(resources: Iterable[ResourceChange]) -> tuple[Counter[str], Counter[str]]:
    """Returns the monthly cost of each item, before the plans are applied and after."""
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for resource in resources:
        for total, attributes in ((before, resource.before), (after, resource.after)):
            for item, usd in _items(resource.type, attributes).items() if attributes else ():
                total[item] += round(usd * 100)
    return before, after


def _items(kind: str, attributes: dict[str, Any]) -> dict[str, float]:
    if kind == "google_container_cluster":
        return {"the cluster's fee": CLUSTER_USD}
    if kind == "google_container_node_pool" and attributes["name"] == SYSTEM_POOL:
        return {"the system node": SYSTEM_NODE_USD}
    if kind == "google_compute_router_nat":
        return {"NAT": NAT_USD}
    if kind == "google_filestore_instance":
        return {"Filestore": attributes["file_shares"][0]["capacity_gb"] * FILESTORE_USD}
    return {}
