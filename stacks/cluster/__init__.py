"""The constructs of the base, cluster and operators stacks."""

import stacks.bindings  # noqa: F401
