"""Runs Terraform's plan on every stack of an environment, in parallel."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from google.api_core.exceptions import NotFound

from stacks.cloud import buckets
from stacks.config.purpose import Lookup
from stacks.config.target import IN_CLUSTER, Target
from trainer.storage.client import PATIENTLY
from tunestack.terraform import Plan, StackFolder


def plan_all(stacks: Mapping[str, StackFolder], *, new: bool, reads_data: bool = True) -> dict[str, Plan]:
    """Plans the stacks. With `new` nothing is looked up; `base` never is, as its plan may add to it."""
    lookups: list[Lookup] = [] if new else ["cluster"]

    def plan(part: str) -> Plan:
        sys.stderr.write(f"Planning {stacks[part].name}\n")
        # With no cluster, what is inside it can't be refreshed. Nor can an upload that may not be read.
        stale = (new and part in IN_CLUSTER) or (part == "workloads" and not reads_data)
        options = ["-refresh=false"] if stale else []
        return stacks[part].plan(*options, lookups=lookups)

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(stacks, pool.map(plan, stacks), strict=True))


def may_read_data(target: Target) -> bool:
    """Tells whether the caller may read the uploaded files. The review workflow's account may not."""
    with buckets.translate_errors(target.bucket), suppress(NotFound):
        return bool(buckets.bucket(target.bucket).test_iam_permissions(["storage.objects.get"], **PATIENTLY))
    return True
