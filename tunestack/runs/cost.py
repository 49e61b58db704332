"""Adds up what an environment's runs and servers cost in one month. Nothing here reads a file."""

import calendar
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from trainer.errors import BadInput
from trainer.runs.folder import StartRecord
from tunestack.runs.cost_records import CostRecords


@dataclass(frozen=True)
class Month:
    """A month of UTC, and the Unix times between which it lies."""

    name: str
    start: float
    end: float

    @classmethod
    def parse(cls, name: str) -> "Month":
        if not (parts := re.fullmatch(r"([1-9][0-9]{3})-(0[1-9]|1[0-2])", name)):
            raise BadInput(f"--month: '{name}' is no month; write it as YYYY-MM, such as 2026-01")
        year, month = map(int, parts.groups())
        start = calendar.timegm((year, month, 1, 0, 0, 0))
        return cls(name, start, start + calendar.monthrange(year, month)[1] * 24 * 3600)

    def part_of(self, start: StartRecord) -> tuple[float, float] | None:
        """Returns from when until when a start held its nodes in this month, if it did."""
        since = max(self.start, start.began - (start.waited or 0))
        until = min(self.end, start.began + start.seconds)
        return (since, until) if since < until else None


@dataclass
class CostItem:
    """One run's or one server's hours in a month, and their cost."""

    name: str
    hours: float = 0
    """A run's count once, however many nodes it has. A server's are those of all its replicas."""
    unpriced_hours: float = 0
    """Those among them that have no recorded price, and so add nothing to `usd`."""
    usd: float = 0


@dataclass(frozen=True)
class MonthlyCost:
    """What an environment's runs and servers cost in one month, by their own records."""

    month: str
    runs: list[CostItem]
    servers: list[CostItem]
    shared_usd: float
    """What is counted more than once, because each run and replica counts its whole node."""
    unreadable: list[str]

    @property
    def usd(self) -> float:
        return sum(item.usd for item in self.runs + self.servers) - self.shared_usd

    @property
    def unpriced_hours(self) -> float:
        return sum(item.unpriced_hours for item in self.runs + self.servers)


class _Stay(NamedTuple):
    since: float
    until: float
    usd_per_hour: float
    """Of the one node."""


def add_up(records: CostRecords, month: Month) -> MonthlyCost:
    runs: dict[str, CostItem] = {}
    stays: dict[str, list[_Stay]] = defaultdict(list)
    for run, starts in sorted(records.starts.items()):
        for start in starts:
            if not (part := month.part_of(start)):
                continue
            item, hours = runs.setdefault(run, CostItem(run)), (part[1] - part[0]) / 3600
            item.hours += hours
            if start.usd_per_hour is None:
                item.unpriced_hours += hours
                continue
            item.usd += hours * start.usd_per_hour
            if start.node:
                stays[start.node].append(_Stay(*part, start.usd_per_hour / start.nodes))
    servers: dict[str, CostItem] = {}
    for replica in sorted(records.replicas, key=lambda each: each.server):
        if totals := replica.months.get(month.name):
            item = servers.setdefault(replica.server, CostItem(replica.server))
            item.hours += totals.get("seconds", 0) / 3600
            item.unpriced_hours += totals.get("unpriced_seconds", 0) / 3600
            item.usd += totals.get("usd", 0)
            since, until = max(month.start, replica.since), min(month.end, replica.until)
            if replica.node and since < until:
                price = totals.get("usd", 0) / (until - since) * 3600
                stays[replica.node].append(_Stay(since, until, price))
    shared = sum(map(_counted_twice, stays.values()))
    return MonthlyCost(month.name, list(runs.values()), list(servers.values()), shared, records.unreadable)


def _counted_twice(stays: Iterable[_Stay]) -> float:
    """Returns what the stays on one node cost beyond the node itself, which is taken at the highest price."""
    coming = sorted(stays, reverse=True)
    present: list[_Stay] = []
    usd = 0.0
    for since, until in pairwise(sorted({time for stay in coming for time in (stay.since, stay.until)})):
        while coming and coming[-1].since <= since:
            present.append(coming.pop())
        present = [stay for stay in present if stay.until > since]
        usd += sum(sorted(stay.usd_per_hour for stay in present)[:-1]) * (until - since) / 3600
    return usd
