"""Defines the interface of a sharding strategy, and implements it for DDP."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import GradientCheckpointingLayer

from trainer.distributed import ranks
from trainer.internals.deepspeed import Fragment, is_partitioned, local_size, whole_size
from trainer.internals.fsdp import shard_of
from trainer.sizing.memory import Layout
from trainer.spec.shardings import SHARDINGS


@dataclass(frozen=True)
class ParameterSlice:
    """A range of a flattened parameter that this rank updates, and its place in the optimizer's buffer."""

    name: str
    start: int  # in the parameter
    size: int
    buffer: torch.Tensor  # what the optimizer updates: the parameter, its shard, or a partition of ZeRO's
    offset: int  # in the buffer

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns its part of the buffer, or of an optimizer's tensor that is shaped like it."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.size]


def trained_parameters(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """Returns the language model's layers: the parts that are recomputed, and that FSDP gathers at a time."""
    own_code = getattr(model, "_no_split_modules", None) or ()  # which may know no other way to name them
    layers, pending = [], [model.get_decoder()]
    while pending:
        module = pending.pop()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in own_code:
            layers.append(module)
        else:
            pending += reversed(list(module.children()))
    return layers


class ShardingStrategy(ABC):
    """A way to shard training over the ranks. Each `optimizer` is the one inside accelerate's wrapper."""

    @abstractmethod
    def configure(self, make_config: Callable[[], Any], layout: Layout) -> Any:
        """Returns TRL's config, which `make_config` makes, set up for this sharding."""

    @abstractmethod
    def adamw(self, optimizer: Any) -> Any:
        """Returns the optimizer that holds the moments."""

    @abstractmethod
    def fragments(self, optimizer: Any, parameters: list[Any]) -> Iterable[Fragment]:
        """Yields the ranges of the parameters that this rank updates."""

    @abstractmethod
    def load_weights(self, model: torch.nn.Module, fill: Callable[[torch.Tensor, str], None]) -> None:
        """Has `fill` load each flattened weight that the model computes with, if that is a copy."""

    def regroup(self, optimizer: Any) -> None:  # noqa: B027
        """Arranges a new optimizer's groups of parameters as the sharding needs them."""

    def keep_shard(self, parameter: torch.nn.Parameter, layout: Layout) -> None:  # noqa: B027
        """Drops all but this rank's part of a weight that has just been loaded."""

    def shard(self, task: Any) -> None:  # noqa: B027
        """Shards a task's models once they are set up, unless transformers' loop does that."""

    def generating(self, model: torch.nn.Module, whole: bool) -> AbstractContextManager[None]:
        """Returns what generating needs beyond TRL's own context. With `whole`, all weights are gathered."""
        return nullcontext()

    def is_replica(self, model: torch.nn.Module) -> bool:
        """Returns whether a lower rank holds the same pieces as this one."""
        return False

    def pieces(self, model: torch.nn.Module, optimizer: Any) -> Iterator[ParameterSlice]:
        names = {parameter: name for name, parameter in trained_parameters(model)}
        return (ParameterSlice(names[each[0]], *each[1:]) for each in self.fragments(optimizer, list(names)))


class Ddp(ShardingStrategy):
    """Plain data parallelism, in which each rank holds the whole model and optimizer."""

    def configure(self, make_config: Callable[[], Any], layout: Layout) -> Any:
        return make_config()

    def adamw(self, optimizer: Any) -> Any:
        return optimizer

    def fragments(self, optimizer: Any, parameters: list[Any]) -> Iterable[Fragment]:
        return ((parameter, 0, parameter.numel(), parameter, 0) for parameter in parameters)

    def load_weights(self, model: torch.nn.Module, fill: Callable[[torch.Tensor, str], None]) -> None:
        """The optimizer updates the very weights that the model computes with."""

    def is_replica(self, model: torch.nn.Module) -> bool:
        return ranks.rank() > 0


def strategy_for(sharding: str) -> ShardingStrategy:
    strategy: ShardingStrategy = resolve_name(SHARDINGS[sharding].strategy)()
    return strategy


@contextmanager
def gathered(parameter: torch.Tensor, *, modify: bool = False) -> Iterator[torch.Tensor]:
    """Yields the whole of a parameter that may be sharded. All ranks must enter the block.

    Only ZeRO-3's can be modified, since FSDP shards a model after all changes to it.
    """
    if isinstance(parameter, DTensor):
        yield parameter.detach().to(ranks.device()).full_tensor()  # type: ignore[attr-defined]
    elif is_partitioned(parameter):
        from deepspeed import zero

        with zero.GatheredParameters([parameter], modifier_rank=0 if modify else None):
            yield parameter
    else:
        yield parameter


def count_parameters(model: torch.nn.Module) -> dict[str, int]:
    return {
        "total": sum(map(whole_size, model.parameters())),
        "trained": sum(whole_size(parameter) for _, parameter in trained_parameters(model)),
        "held_by_rank": sum(local_size(shard_of(parameter)) for parameter in model.parameters()),
    }
