"""Lists the ways of sharding a run over its ranks. A new one is one row of `SHARDINGS`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class Sharding:
    """A way to partition a run's optimizer state and weights over its ranks."""

    strategy: str
    """Its implementation of `trainer.distributed.sharding.ShardingStrategy`, as `MODULE:CLASS`."""
    shards_optimizer: bool = False
    """Whether the gradients and the optimizer's state are partitioned."""
    shards_weights: bool = False
    has_master_weights: bool = False
    """Whether the optimizer updates an fp32 copy of its own, so that the model's weights can have 16 bits."""
    gathers_by_module: bool = False
    """Whether a weight is whole only while its own module runs, and not while its whole layer does.

    That rules out quantised weights, single trained rows, and our own output layer.
    """


# The fastest comes first, which is the order in which `auto` tries them.
SHARDINGS = {
    "ddp": Sharding("trainer.distributed.sharding:Ddp"),
    "zero2": Sharding("trainer.distributed.zero:Zero2", shards_optimizer=True, has_master_weights=True),
    "fsdp": Sharding("trainer.distributed.fsdp:Fsdp", shards_optimizer=True, shards_weights=True),
    "zero3": Sharding(
        "trainer.distributed.zero:Zero3",
        shards_optimizer=True,
        shards_weights=True,
        has_master_weights=True,
        gathers_by_module=True,
    ),
}
if TYPE_CHECKING:
    ShardingName = str
else:
    ShardingName = Literal["auto", *SHARDINGS]
