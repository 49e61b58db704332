"""Lists the ways of sharding a run over its ranks. A new one is one row of `SHARDINGS`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class Sharding:
    """A way to partition a run's optimizer state and weights over its ranks."""

    strategy: str
    """Its implementation of `trainer.distributed.sharding.ShardingStrategy`, as `MODULE:CLASS`."""
    shards_optimizer: bool = False
    """Whether the gradients and the optimizer's state, with its fp32 copy of the weights, are partitioned."""
    shards_weights: bool = False


# The fastest comes first, which is the order in which `auto` tries them.
SHARDINGS = {
    "ddp": Sharding("trainer.distributed.sharding:Ddp"),
    "zero2": Sharding("trainer.distributed.zero:Zero2", shards_optimizer=True),
    "zero3": Sharding("trainer.distributed.zero:Zero3", shards_optimizer=True, shards_weights=True),
}
if TYPE_CHECKING:
    ShardingName = str
else:
    ShardingName = Literal["auto", *SHARDINGS]
