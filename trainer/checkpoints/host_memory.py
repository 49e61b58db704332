"""Measures the host memory that this process could take without being killed for it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.sizing.saving import SPARE_MEMORY_SHARE

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller that /proc/self/cgroup names, which is none in cgroup v2: the files of the limit and
# of the use, and the prefix of the keys in memory.stat.
_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def room() -> int:
    """Returns the bytes that are free under the tightest limit, less a share of that limit."""
    machine = psutil.virtual_memory()
    limits = (machine.total, machine.available), *_cgroup_limits()
    return int(min(free - SPARE_MEMORY_SHARE * min(limit, machine.total) for limit, free in limits))


def held() -> int:
    """Returns this process's bytes, without those that are mapped from files."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yields the limit and the free bytes of each cgroup around this process. The page cache gives way."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _NAMES:
            continue
        limit_file, use_file, prefix = _NAMES[controller]
        own = Path(path.lstrip("/"))
        for group in (CGROUPS / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # It isn't mounted here, or its limit is "max".
                limit, used = (int((group / name).read_text()) for name in (limit_file, use_file))
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield limit, limit - used + cached
