"""Pairs an entry of `serve` with its promoted model, and settles its size, its rollout and its price."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from stacks.config.catalog import HOURS
from stacks.config.pool import Node
from stacks.config.promotion import Promotion
from stacks.config.server import ServerSettings
from stacks.config.target import Target
from stacks.workloads.placement import NodeResources, room
from stacks.workloads.serving.sharing import SharedPool, replica_gpus, replica_share
from trainer.spec.promoted import PromotedModel

PORT = 8000
USUAL_LENGTH = 8192
CHECK = NodeResources(0.05, 2, None)  # for the container that checks the engine
FUSE_CPUS, FUSE_GIB = 0.25, 0.25  # A node's room allows for only one pod's sidecar, and it may hold several.


@dataclass(frozen=True)
class Server:
    """A name of an environment's `serve` block with the model that is pinned there."""

    target: Target
    name: str
    promotion: Promotion

    @property
    def settings(self) -> ServerSettings:
        return self.target.environment.serve[self.name]

    @property
    def model(self) -> PromotedModel:
        return self.promotion.model

    @property
    def release(self) -> str:
        return f"serve-{self.name}"

    @property
    def url(self) -> str:
        return url_of(self.target, self.name)

    @cached_property
    def pool(self) -> SharedPool:
        return SharedPool(self.target, self.target.environment.pool_of(self.name))

    @property
    def node(self) -> Node:
        return self.target.environment.node(self.pool.name)

    @property
    def on_spot(self) -> bool:
        return "spot" in self.target.environment.pools[self.pool.name].capacities

    @property
    def gpus(self) -> int:
        return replica_gpus(self.target, self.name)

    @property
    def share(self) -> Fraction:
        return replica_share(self.target, self.name)

    @property
    def cpus(self) -> float:
        return room(self.target, self.pool.name).cpus * float(self.share)

    @cached_property
    def resources(self) -> NodeResources:
        """What the engine gets of a replica's share of its node."""
        free, share = room(self.target, self.pool.name), float(self.share)
        shares_node = self.target.on_gke and share < 1
        cpus = self.cpus - CHECK.cpus - (FUSE_CPUS if shares_node else 0)
        memory = free.memory_gib * share - CHECK.memory_gib - (FUSE_GIB if shares_node else 0)
        return NodeResources(max(0.001, cpus), max(0, memory), free.disk_gib and free.disk_gib * share)

    @property
    def precision(self) -> str:
        """Not every CPU computes in 16 bits, nor every GPU in bf16."""
        if not (gpu := self.node.gpu):
            return "fp32"
        if self.model.precision == "fp32":
            return "fp32"
        return (
            "bf16" if gpu.bf16 and (self.model.precision == "bf16" or not self.model.takes_fp16) else "fp16"
        )

    @property
    def max_length(self) -> int:
        size = self.model.size
        return self.settings.max_length or min(size.positions, max(USUAL_LENGTH, size.longest))

    @property
    def surges(self) -> bool:
        """Whether the pool has room for a new replica to start before an old one goes."""
        return self.target.environment.autopilot or self.pool.room_for(self.share) > 0

    @property
    def pauses(self) -> bool:
        """Whether a rollout leaves no replica to answer for a while."""
        return not self.surges and self.settings.replicas == 1

    @property
    def usd_per_month(self) -> float | None:
        """The most, between rollouts."""
        price = self.pool.most_usd_per_hour(self.share)
        return None if price is None else round(price * self.settings.replicas * HOURS, 2)


def url_of(target: Target, name: str) -> str:
    return f"http://{name}.{target.namespace}:{PORT}/v1"


def servers_of(target: Target, root: Path) -> list[Server]:
    """Reads each pin's record from the workspace."""
    return [
        Server(target, name, Promotion.read(root, target.name, name, settings.model))
        for name, settings in target.environment.serve.items()
        if settings.model
    ]
