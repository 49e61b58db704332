"""Divides a pool between its servers, which always hold their part, and the runs, which get the rest."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from stacks.config.target import Target
from stacks.workloads.placement import room


def replica_gpus(target: Target, name: str) -> int:
    environment = target.environment
    of_node = environment.node(environment.pool_of(name)).gpus
    return of_node if environment.autopilot or not of_node else environment.serve[name].gpus or 1


def replica_share(target: Target, name: str) -> Fraction:
    """Returns the share of a node that one replica takes."""
    environment = target.environment
    pool, cpus = environment.pool_of(name), environment.serve[name].cpus
    if gpus := replica_gpus(target, name):
        return Fraction(gpus, environment.node(pool).gpus)
    return share_of_cpus(target, pool, cpus) if cpus else Fraction(1, 2)


def share_of_cpus(target: Target, pool: str, cpus: float) -> Fraction:
    return min(Fraction(1), Fraction(round(cpus * 1000), round(room(target, pool).cpus * 1000)))


@dataclass(frozen=True)
class SharedPool:
    """A pool with the replicas that are to run on it."""

    target: Target
    name: str

    @cached_property
    def _servers(self) -> list[tuple[Fraction, int]]:
        """The share of a node of each server's replicas, and their number."""
        environment = self.target.environment
        return [
            (replica_share(self.target, server), settings.replicas)
            for server, settings in environment.serve.items()
            if environment.pool_of(server) == self.name and settings.replicas
        ]

    @cached_property
    def replicas(self) -> list[Fraction]:
        """The share of a node of each."""
        return [share for share, count in self._servers for _ in range(count)]

    @cached_property
    def nodes(self) -> list[Fraction]:
        """The share that replicas take of each node that has any, when they are packed."""
        return _packed(self.replicas)

    @cached_property
    def most_nodes(self) -> int:
        """How many nodes they may keep up. A new replica stays where it found room beside the old ones."""
        rolling = _packed([*self.replicas, *(share for share, _ in self._servers)])
        return max(len(self.nodes), min(len(rolling), len(self.replicas), self.max_nodes))

    @property
    def max_nodes(self) -> int:
        return self.target.environment.pools[self.name].max_nodes

    @property
    def left(self) -> Fraction:
        """How many nodes' worth the runs have."""
        return Fraction(max(0, self.max_nodes - sum(self.replicas)))

    def room_for(self, share: Fraction) -> int:
        """Returns how many pods of that share of a node fit beside the replicas, also after rollouts."""
        spread = [Fraction(0)] * self.most_nodes
        for each in sorted(self.replicas, reverse=True):
            heapq.heapreplace(spread, spread[0] + each)
        return min(
            sum(max(0, (1 - taken) // share) for taken in nodes)
            + max(0, self.max_nodes - len(nodes)) * (1 // share)
            for nodes in (self.nodes, spread)
        )

    def most_usd_per_hour(self, share: Fraction) -> float | None:
        """Returns a replica's part of the price of the servers' nodes, which are billed whole."""
        price = self.target.environment.node(self.name).usd_per_hour
        if price is None:
            return None
        return price * self.most_nodes * float(share / sum(self.replicas)) if self.replicas else 0


def _packed(shares: Iterable[Fraction]) -> list[Fraction]:
    """Puts each, the largest first, on the first node that has room."""
    nodes: list[Fraction] = []
    first_with_room, last = 0, None
    for share in sorted(shares, reverse=True):
        first_with_room, last = first_with_room if share == last else 0, share
        while first_with_room < len(nodes) and nodes[first_with_room] + share > 1:
            first_with_room += 1
        if first_with_room == len(nodes):
            nodes.append(Fraction(0))
        nodes[first_with_room] += share
    return nodes
