"""Defines the base class of every stack, and builds the Terraform expressions that stacks share."""

import base64
import hashlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from cdktf import (
    GcsBackend,
    ITerraformDependable,
    LocalBackend,
    TerraformElement,
    TerraformResource,
    TerraformStack,
    TerraformVariable,
    Token,
)
from constructs import Construct

from stacks.config.purpose import LOOKUPS, Lookup, Purpose
from stacks.config.target import Target

Dependencies = list[ITerraformDependable]
"""The resources that must exist before another is created, and that outlast it in a teardown."""


class Stack(TerraformStack):
    """The base class of an environment's CDKTF stacks, with their backend, providers and stable addresses."""

    def __init__(self, scope: Construct, part: str, target: Target, root: Path, purpose: Purpose) -> None:
        name = f"{target.name}-{part}"
        super().__init__(scope, name)
        self.target, self.purpose = target, purpose
        if purpose == "offline":
            LocalBackend(self, path="offline.tfstate")
        elif bucket := target.environment.state_bucket:
            GcsBackend(self, bucket=bucket, prefix=target.state_prefix(part))
        else:
            LocalBackend(self, path=str(root / target.local_state(part)))
        TerraformVariable(
            self,
            LOOKUPS,
            type="set(string)",
            default=list(get_args(Lookup)),
            description="What can be looked up. Empty, to plan a new environment.",
        )

    def _allocate_logical_id(self, tf_element: Any) -> str:
        """Makes a resource's address its path in the stack, without the hash that CDKTF would add."""
        path: str = getattr(tf_element, "node", tf_element).path  # An asset passes its node.
        return path.removeprefix(f"{self.node.path}/").replace("/", "_")

    def resources(self) -> list[TerraformResource]:
        """Returns the resources that the stack has so far."""
        return [each for each in self.node.find_all() if isinstance(each, TerraformResource)]

    def use_google(self) -> None:
        from cdktf_cdktf_provider_google.provider import GoogleProvider

        target = self.target
        GoogleProvider(
            self, "google", project=target.project, region=target.region, default_labels=target.labels
        )
        # The bindings pin 6.50.0, which conda-forge lacks.
        self.add_override("terraform.required_providers.google.version", ">= 6.49.2, < 7.0.0")


def digest(text: str) -> str:
    """Returns a short stand-in for a text, by which Terraform notices that it has changed."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def trigger(
    scope: Construct, id: str, facts: Mapping[str, Any], after: Sequence[ITerraformDependable] = ()
) -> TerraformResource:
    """Creates a `terraform_data` that is replaced when the facts change.

    CDKTF's own class for it runs `terraform version` for each one, which takes Terraform on the PATH and
    asks HashiCorp for the latest release.
    """
    resource = TerraformResource(
        scope, id, terraform_resource_type="terraform_data", depends_on=list(after) or None
    )
    resource.add_override("triggers_replace", facts or {"version": "1"})  # CDKTF drops an empty resource.
    return resource


def local_exec(resource: TerraformResource, module: str, *arguments: str) -> None:
    """Has Terraform run `python -m module` with these arguments when it creates the resource."""
    *options, command = arguments
    interpreter = [literal(sys.executable), "-m", module, *options]
    resource.add_override("provisioner.local-exec", {"interpreter": interpreter, "command": command})


def is_deployed(lookup: Lookup) -> str:
    """Returns a Terraform expression: whether that stack is deployed, so that it can be looked up."""
    return f'contains(var.{LOOKUPS}, "{lookup}")'


def count_if_deployed(lookup: Lookup) -> float:
    """Returns the `count` of a data source that reads what that stack creates."""
    return Token.as_number(f"${{{is_deployed(lookup)} ? 1 : 0}}")


def address(source: Any) -> str:
    """Returns a data source's address, for use in an expression."""
    return f"data.{source.terraform_resource_type}.{source.friendly_unique_id}"


def looked_up(source: TerraformElement, attribute: str, placeholder: str) -> str:
    """Returns an attribute of a data source with `count_if_deployed`, or else the placeholder."""
    found = address(source)
    return f'${{length({found}) > 0 ? {found}[0].{attribute} : "{placeholder}"}}'


def literal(text: str | Path) -> str:
    """Escapes a user's text, so that Terraform finds nothing in it to evaluate."""
    return os.fspath(text).replace("${", "$${").replace("%{", "%%{")


def quoted(text: str | Path) -> str:
    """Returns a user's text as a string literal for a Terraform expression."""
    return json.dumps(literal(text), ensure_ascii=False)


def text(words: str) -> str:
    """Returns any text as an expression in which neither Terraform nor CDKTF finds anything to evaluate."""
    encoded = base64.b64encode(words.encode(errors="replace")).decode()
    return f'${{base64decode("{encoded}")}}'


def waive(resource: TerraformResource, **reasons: str) -> None:
    """Records in the synthesized stack why a Checkov rule doesn't apply to this resource."""
    skips = [{"id": rule, "comment": reason} for rule, reason in reasons.items()]
    resource.add_override("//", {"checkov": {"skip": skips}})
