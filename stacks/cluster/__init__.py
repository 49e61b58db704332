"""Holds the CDKTF constructs of the four stacks: base, cluster, operators and workloads."""

import stacks.toolchain.bindings  # noqa: F401
