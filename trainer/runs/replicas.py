"""Defines what a server's replicas record in the environment's storage, which outlives the cluster.

| Under servers/NAME/      | Is written                   | For                                        |
| replicas/POD.json        | while the replica has a node | `tunestack cost`                           |
| served/SECONDS-DIGEST    | when it has passed its check | the gate. A reviewer may read only names   |
"""

from __future__ import annotations

import re
import time
from calendar import timegm
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer.runs import schema

SERVERS, REPLICAS, SERVED = "servers", "replicas", "served"
TYPES = {
    "server": str,
    "model": str,
    "until": (int, float),
    "months": {str: {str: (int, float)}},
    "node": str,
}


def server_path(name: str) -> str:
    return f"{SERVERS}/{name}"


def served_name(digest: str, now: float) -> str:
    return f"{SERVED}/{now:.0f}-{digest}"


def served_digests(names: Iterable[str]) -> list[str]:
    """Returns the models that have served, by the names under a server's folder. The latest comes last."""
    found = filter(None, (re.fullmatch(rf"{SERVED}/(\d+)-(\w+)", name) for name in names))
    newest_first = (match[2] for match in sorted(found, key=lambda match: int(match[1]), reverse=True))
    return list(dict.fromkeys(newest_first))[::-1]


def by_month(start: float, end: float) -> Iterator[tuple[str, float]]:
    """Yields each month of UTC between two times, as YYYY-MM, with its seconds."""
    while start < end:
        year, month = time.gmtime(start)[:2]
        until = min(end, timegm((year + month // 12, month % 12 + 1, 1, 0, 0, 0)))
        yield f"{year:04}-{month:02}", until - start
        start = until


@dataclass
class ReplicaRecord:
    """The time for which one replica has had its node, and that node's cost at the prices of the time."""

    server: str
    model: str
    until: float
    """The time up to which it counts."""
    months: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each month its `seconds`, their cost in `usd`, and the `unpriced_seconds` among them."""
    node: str = ""

    @classmethod
    def parse(cls, content: Mapping[str, Any] | None) -> ReplicaRecord | None:
        """Returns None for a record that is damaged, or is being written."""
        if not content or not content.keys() >= TYPES.keys() or schema.misfit(content, TYPES):
            return None
        return cls(**{key: content[key] for key in TYPES})

    @property
    def since(self) -> float:
        return self.until - sum(totals.get("seconds", 0) for totals in self.months.values())

    def count(self, now: float, usd_per_hour: float | None) -> None:
        for month, seconds in by_month(self.until, now):
            priced = {"usd": seconds / 3600 * usd_per_hour} if usd_per_hour is not None else {}
            totals = self.months.setdefault(month, {})
            for key, amount in {"seconds": seconds, **(priced or {"unpriced_seconds": seconds})}.items():
                totals[key] = totals.get(key, 0) + amount
        self.until = max(self.until, now)
