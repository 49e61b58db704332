"""Counts the cores that this process may use."""

import math
import os
from pathlib import Path

from trainer import variables

CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]  # of cgroup v2, and of v1


def usable_cores() -> int:
    """Returns the least of its affinity, its container's quota and its pod's request. Needs Linux."""
    limits = [len(os.sched_getaffinity(0)), float(os.environ.get(variables.CPUS) or math.inf)]
    for names in QUOTA_FILES:
        if all((CGROUP / name).is_file() for name in names):
            quota, period = " ".join((CGROUP / name).read_text() for name in names).split()
            if quota.isdigit():  # Without one, it is "max" or -1.
                limits.append(int(quota) / int(period))
    return max(1, math.ceil(min(limits)))
