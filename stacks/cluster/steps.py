"""Has Terraform take the steps of `stacks.lifecycle`, as provisioners and as data sources."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from cdktf import ITerraformDependable, TerraformDataSource, TerraformResource

from stacks import lifecycle
from stacks.cloud.kubeconfig import kubeconfig
from stacks.cluster.stack import Stack, address, digest, literal, trigger
from stacks.lifecycle.order import ORDER, STEP, encode


def on_create(
    stack: Stack,
    id: str,
    step: str,
    facts: Mapping[str, Any],
    after: Sequence[ITerraformDependable] = (),
    **arguments: Any,
) -> TerraformResource:
    """Takes a step in the first deploy, and again whenever the facts change."""
    resource = trigger(stack, f"{STEP}{id}", facts, after)
    resource.add_override("provisioner.local-exec", _provisioner(stack, step, arguments))
    return resource


def on_destroy(
    stack: Stack, id: str, step: str, after: Sequence[ITerraformDependable] = ()
) -> TerraformResource:
    """Takes a step in a teardown, before what is in `after` goes. Creating it does nothing."""
    resource = trigger(stack, f"{STEP}{id}", {}, after)
    # Terraform forgets the stored dependencies of a resource that it finds unchanged. So without this, what
    # has left the files since the last deploy would be destroyed while the step is still at work.
    paths = sorted(each.node.path for each in after if isinstance(each, TerraformResource))
    resource.add_override("input", digest(" ".join(paths)))
    before_destroying(stack, resource, step)
    return resource


def before_destroying(stack: Stack, resource: TerraformResource, step: str, **arguments: Any) -> None:
    """Takes a step first whenever the resource is destroyed. If the step fails, the resource stays.

    Terraform reads this from the configuration. So a resource that may go needs `count = 0`, not removal.
    """
    resource.add_override(
        "provisioner.local-exec", _provisioner(stack, step, arguments) | {"when": "destroy"}
    )


def look_up(stack: Stack, id: str, step: str, count: float = 1, **arguments: Any) -> str:
    """Takes a step during each plan. Returns an expression for its answer, which is {} with a count of 0.

    The problems that it finds stop a deploy, and never a destroy.
    """
    stack.add_override(
        "terraform.required_providers.external", {"source": "hashicorp/external", "version": "2.3.5"}
    )
    source = TerraformDataSource(stack, id, terraform_resource_type="external", count=count)
    source.add_override("program", [*_interpreter(), step])
    source.add_override("query", {ORDER: _order(stack, arguments)})
    answer = f"try({address(source)}[0].result, {{}})"
    problems = f'lookup({answer}, "problems", "")'
    refuse(stack, id, f'${{{problems} == ""}}', f"${{{problems}}}")
    return answer


def refuse(stack: Stack, id: str, unless: str, message: str) -> None:
    """Fails any plan in which a condition is false, except a destroy's, which skips preconditions."""
    check = trigger(stack, f"{STEP}check_{id}", {})
    check.add_override("lifecycle.precondition", [{"condition": unless, "error_message": message}])


def _provisioner(stack: Stack, step: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    environment = {ORDER: _order(stack, arguments)}
    return {"interpreter": _interpreter(), "command": step, "environment": environment, "quiet": True}


def _interpreter() -> list[str]:
    return [literal(sys.executable), "-m", lifecycle.__name__]


def _order(stack: Stack, arguments: Mapping[str, Any]) -> str:
    target = stack.target
    return encode(
        {
            "name": target.name,
            "environment": target.environment.model_dump(mode="json"),
            "kubeconfig": "" if target.on_gke else kubeconfig(),
            "arguments": arguments,
        }
    )
