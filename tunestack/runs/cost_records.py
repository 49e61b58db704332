"""Reads the records of the time for which an environment's runs and servers have held nodes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainer.errors import BadInput
from trainer.runs.folder import LOGS, START_PREFIX, StartRecord, in_parallel, parse_json, run_path
from trainer.runs.record import LATEST_TIME, RunFiles
from trainer.runs.replicas import REPLICAS, SERVERS, ReplicaRecord
from trainer.runs.schema import number
from tunestack.runs.site import RunSite

if TYPE_CHECKING:
    from stacks.cloud.storage import EnvironmentStorage

_START = re.compile(rf"{START_PREFIX}\d+\.json")
_REPLICA = re.compile(rf"[^/]+/{REPLICAS}/[^/]+\.json")


@dataclass
class CostRecords:
    """The records of all of an environment's starts and replicas, whatever the workspace holds now."""

    starts: dict[str, list[StartRecord]] = field(default_factory=dict)
    """By run."""
    replicas: list[ReplicaRecord] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """Where each record is that can't be read. A whole share that is out of reach is one."""


def read(site: RunSite) -> CostRecords:
    from stacks.cloud.storage import EnvironmentStorage

    if not site.target:
        raise BadInput("--env is empty; name an environment in environments/")
    records = CostRecords()
    if site.target.claim and not site.open_claim(needed=not site.bucket):
        records.unreadable.append(f"nfs://{run_path('')}")
    places = [EnvironmentStorage(place) for place in (site.bucket, site.claim) if place]
    for run, (starts, unreadable) in in_parallel(
        lambda run: _starts(places, run), sorted(site.stored)
    ).items():
        records.starts[run] = starts
        records.unreadable += unreadable
    for _, where, content in _contents(places[0].folder(SERVERS), "", _REPLICA):
        if (replica := ReplicaRecord.parse(content)) and _has_amounts(replica):
            records.replicas.append(replica)
        else:
            records.unreadable.append(where)
    return records


def _starts(places: list[EnvironmentStorage], run: str) -> tuple[list[StartRecord], list[str]]:
    """Counts a start once. A run on NFS copies its records to the bucket, while the last still grows."""
    starts: dict[tuple[str, float], StartRecord] = {}
    unreadable = []
    for place in places:
        for name, where, content in _contents(place.folder(run_path(run)), f"{LOGS}/", _START):
            if (start := StartRecord.parse(content)) and _is_possible(start):
                starts[name, start.began] = start
            else:
                unreadable.append(where)
    return list(starts.values()), unreadable


def _contents(
    files: RunFiles, folder: str, pattern: re.Pattern[str]
) -> Iterator[tuple[str, str, dict[str, Any] | None]]:
    """Yields the name, the location and the JSON of each file that matches."""
    names = sorted(filter(pattern.fullmatch, files.sizes(folder)))
    for name, text in in_parallel(files.read, names).items():
        yield name, f"{files}{name}", parse_json(text)


def _is_possible(start: StartRecord) -> bool:
    amounts = start.began, start.seconds, start.waited or 0, start.usd_per_hour or 0
    return min(amounts) >= 0 and start.nodes >= 1 and start.began + start.held_seconds < LATEST_TIME


def _has_amounts(replica: ReplicaRecord) -> bool:
    amounts = (amount for totals in replica.months.values() for amount in totals.values())
    return all(number(amount) is not None and amount >= 0 for amount in amounts)
