"""Synthesizes a workspace's environments as CDKTF stacks."""

import stacks.toolchain.bindings  # noqa: F401

# isort: split
import os
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import cast

from cdktf import App
from constructs import Construct

from stacks.cluster import steps
from stacks.cluster.operators import OperatorsStack
from stacks.cluster.servers import add_gate
from stacks.cluster.stack import Stack, text
from stacks.cluster.workloads import WorkloadsStack
from stacks.config.purpose import PURPOSE, Purpose
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads.serving.server import servers_of
from stacks.workspace import Workspace
from trainer.errors import EXIT_BAD_INPUT, BadInput

# cdktf sets this, and doesn't say whether it deploys or destroys. So there, a refusal is left to Terraform.
UNDER_CDKTF = "CDKTF_CONTINUE_SYNTH_ON_ERROR_ANNOTATIONS"


def add_environment(
    scope: Construct, target: Target, runs: Sequence[Run], root: Path, purpose: Purpose | None = None
) -> list[Stack]:
    """Adds an environment's stacks, each depending on the one before. `root` is the workspace."""
    purpose = purpose or _purpose()
    servers = servers_of(target, root) if purpose in ("deploy", "offline") else []
    layers: list[Stack] = []
    if target.on_gke:  # Google's bindings take seconds to load.
        from stacks.cluster.base import BaseStack
        from stacks.cluster.gke import ClusterStack

        layers += [BaseStack(scope, target, root, purpose), ClusterStack(scope, target, root, purpose)]
    layers += [
        OperatorsStack(scope, target, root, purpose),
        WorkloadsStack(scope, target, runs, servers, root, purpose),
    ]
    # So a refused pin stops a deploy before it makes a cluster or installs an operator.
    installs = not target.on_gke and target.environment.operators_to_install
    gated = {"cluster", "workloads", *(["operators"] if installs else [])}
    for part, stack in zip(target.stacks, layers, strict=True):
        add_gate(stack, servers if part in gated else [])
    for earlier, later in pairwise(layers):
        later.add_dependency(earlier)
    return layers


def _purpose() -> Purpose:
    return cast(Purpose, os.environ.get(PURPOSE, "deploy"))


def main(extend: Callable[[Target, dict[str, Stack]], object] | None = None) -> None:
    """Synthesizes the workspace in the current folder; `TUNESTACK_ENV` limits that to one environment.

    `extend` gets each environment with its stacks, by the names of `Target.stacks`, to add resources to.
    """
    root, only = Path.cwd(), os.environ.get("TUNESTACK_ENV") or None
    purpose, refusal = _purpose(), None
    try:
        try:
            workspace = (
                Workspace.load(root, only) if purpose in ("deploy", "offline") else Workspace(root, only)
            )
            names = list(workspace.environments)
        except BadInput as error:
            workspace, purpose, refusal = Workspace(root, only), "teardown", error
            if not (UNDER_CDKTF in os.environ and (names := workspace.valid_environments())):
                raise
            print(f"{refusal}\nUntil that is mended, the stacks can only be destroyed.", file=sys.stderr)
        app = App(stack_traces=False)
        for name in names:
            runs = workspace.runs(name) if purpose in ("deploy", "offline") else []
            target = workspace.target(name)
            layers = add_environment(app, target, runs, root, purpose)
            for stack in layers if refusal else ():
                steps.refuse(stack, "workspace", '${terraform.workspace == ""}', text(str(refusal)))
            if extend:
                extend(target, dict(zip(target.stacks, layers, strict=True)))
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    app.synth()


if __name__ == "__main__":
    main()
