"""Adds a Helm release for each server, and the gate that its pin must pass before anything is created."""

import json
from collections.abc import Sequence

from cdktf import ITerraformDependable

from stacks.cluster import steps
from stacks.cluster.chart_values import chart_values
from stacks.cluster.kubernetes import KubernetesStack
from stacks.cluster.stack import Dependencies, Stack, count_if_deployed, digest, trigger
from stacks.workloads.serving.engines import needs_token
from stacks.workloads.serving.manifests import manifests, template
from stacks.workloads.serving.server import Server


def add_gate(stack: Stack, servers: Sequence[Server]) -> None:
    """`plan` and `up` ask for themselves and leave this out of the review's plan, which it would fail."""
    if servers:
        promotions = {server.name: server.promotion.model_dump(mode="json") for server in servers}
        steps.look_up(stack, "gate", "check_pins", count_if_deployed("base"), promotions=promotions)


def add_server(
    stack: KubernetesStack, server: Server, secret_values: list[str], after: Dependencies
) -> ITerraformDependable:
    """The release is upgraded in place, and the Deployment rolls. The deploy doesn't wait for that."""
    # The review reads these from the plan, before and after.
    facts = {
        "server": server.name,
        "model": server.model.pin,
        "replicas": server.settings.replicas,
        "pool": server.pool.name,
        "clients": ", ".join(server.settings.clients),
        "pods": digest(json.dumps(template(server))),
        "usd_per_month": json.dumps(server.usd_per_month),
    }
    trigger(stack, f"server_{server.name}", facts)
    return stack.release(
        f"serve_{server.name}",
        name=server.release,
        namespace=stack.target.namespace,
        values=[chart_values(manifests(server)), *(secret_values if needs_token(server) else [])],
        depends_on=after,
        atomic=False,
        wait=False,
        force_update=True,  # A merge would keep parts of the template that the supervisor has put back.
    )
