"""Turns manifests into the values of the Helm chart that emits them unchanged."""

import re
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

import yaml


class _QuotingDumper(yaml.SafeDumper):
    """A YAML dumper that quotes every string, or Helm would take `y` or `2e-4` for a boolean or a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)


def chart_values(manifests: Iterable[dict[str, Any]], apart: Iterable[dict[str, Any]] = ()) -> str:
    """Returns the values with which the chart emits these manifests, in order and unchanged.

    Those `apart` get a document each, which is where Helm looks for a resource policy.
    """
    # Helm would sort separate documents by kind, and so create a TrainJob before its TrainingRuntime.
    in_order = {"apiVersion": "v1", "kind": "List", "items": list(manifests)}
    text = yaml.dump_all([in_order, *apart], Dumper=_QuotingDumper, sort_keys=False, width=sys.maxsize)
    # Written as YAML escapes: what would start a Terraform template or a CDKTF token, and what Helm erases.
    text = re.sub(r"[$%#&](?=\{)|<(?=no value>)", lambda found: f"\\x{ord(found[0]):02x}", text)
    return "manifests: |\n" + textwrap.indent(text, "  ")
