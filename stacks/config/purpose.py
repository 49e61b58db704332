"""Tells the CDKTF app which mode to synthesize in, such as a deploy, an offline plan or a teardown."""

from typing import Literal

PURPOSE = "TUNESTACK_PURPOSE"
Purpose = Literal[
    "deploy",  # the default, and what plain cdktf gets
    "offline",  # a plan of a new environment: empty state, and nothing to download
    "teardown",  # no experiment is read, so that a broken one can't stand in the way
    "purge",  # a teardown in which the bucket and Filestore have lost their protection
]

LOOKUPS = "lookups"
"""A Terraform variable: what exists already and may be read, so that it can be looked up."""
Lookup = Literal["base", "cluster"]

HEALTHY = "healthy"
"""A variable of the workloads stack: the runs that a higher `compute.attempt` leaves alone."""
STORED_KEYS = "stored_keys"
"""A variable of the workloads stack: the keys of the first release's runs, if equivalent to the files'."""
