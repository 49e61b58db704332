"""Chooses how a run is put on its devices: the way that fits with the shortest step."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainer.sizing.parameters import can_shard
from trainer.sizing.speed import Throughput, gathering_seconds, sampling_gathers, step_time, token_seconds
from trainer.spec import Settings, Train
from trainer.spec.families import Family
from trainer.spec.shardings import SHARDINGS
from trainer.spec.tasks import TASKS

if TYPE_CHECKING:
    from trainer.sizing.memory import Footprint

WORTH_IT = 0.95  # a later sharding is taken only if its step is shorter than this share
SPOT_SECONDS = 3  # for a micro-batch, since a run can stop only between two, and Spot gives 15
# These arguments of TRL count on padded rows, or on transformers' own layers.
PLAIN_ARGUMENTS = "activation_offloading", "neftune_noise_alpha", "router_aux_loss_coef", "torch_compile"


def suits_own_head(task: str, sharding: str) -> bool:
    """Returns whether our output layer for CPUs can be used, which needs its weight whole."""
    return TASKS[task].suits_cpu_head and not SHARDINGS[sharding].gathers_by_module


def why_plain(settings: Settings, family: Family, images: bool = False) -> str | None:
    """Returns why the run can't take the fast path, or None if it can."""
    if not settings.compute.fast_path:
        return "compute.fast_path is off"
    if images:
        return "the rows have images"
    if settings.task_spec.is_reward_model:
        return "the fast path doesn't know a reward model's head"
    if settings.trust_remote_code:
        return "the fast path doesn't know a model's own code"
    if why := family.why_plain():
        return why
    for name, value in settings.trl_arguments.items():
        if value and name.startswith(PLAIN_ARGUMENTS):
            return f"trl.{name} needs it"
    return None


@dataclass(frozen=True)
class Device:
    """The GPU, or share of a CPU, that a rank trains on. The pod measures it; the forecast looks it up."""

    is_gpu: bool
    has_bf16: bool
    """In hardware, and not emulated."""
    memory: int
    """The bytes that one rank may use."""

    def precision_for(self, asked: str, family: Family) -> str:
        """Resolves `train.precision`. A CPU trains in fp32 where a GPU would in fp16."""
        without_bf16 = "fp32" if family.overflows_in_fp16 else "fp16"
        precision = ("bf16" if self.has_bf16 else without_bf16) if asked == "auto" else asked
        return "fp32" if precision == "fp16" and not self.is_gpu else precision


@dataclass(frozen=True)
class Layout:
    """A run's choice of sharding, offload, gradient checkpointing and micro-batch size."""

    sharding: str
    offload: bool
    gradient_checkpointing: bool
    micro_batch_size: int
    checkpointed_layers: int | None = None
    """If only the first so many are."""
    replicas: int = 1
    """How many groups of ranks each hold all the shards: 1, or one for each node."""
    offload_activations: bool = False
    """Whether the checkpointed layers' inputs wait for the backward pass in host memory."""

    def recomputed(self, layers: int) -> int:
        return (self.checkpointed_layers or layers) * self.gradient_checkpointing

    def has_8bit_moments(self, train: Train) -> bool:
        """On the host, 8-bit AdamW takes more memory than the fused one, and is some fifty times slower."""
        return train.optimizer == "adamw-8bit" and not self.offload

    @property
    def shards_optimizer(self) -> bool:
        return SHARDINGS[self.sharding].shards_optimizer

    @property
    def shards_weights(self) -> bool:
        return SHARDINGS[self.sharding].shards_weights

    @property
    def has_master_weights(self) -> bool:
        return SHARDINGS[self.sharding].has_master_weights

    @property
    def gathers_by_module(self) -> bool:
        return SHARDINGS[self.sharding].gathers_by_module

    @property
    def gathers_by_layer(self) -> bool:
        return self.shards_weights and not self.gathers_by_module

    @property
    def in_words(self) -> str:
        some = f" in {self.checkpointed_layers} of the layers" if self.checkpointed_layers else ""
        options = {
            f"{self.sharding}{' within each node' if self.replicas > 1 else ''}": True,
            "offload": self.offload,
            f"gradient checkpointing{some}": self.gradient_checkpointing,
            "offloaded activations": self.offload_activations,
        }
        return ", ".join(name for name, chosen in options.items() if chosen)


def choose_layout(footprint: "Footprint", memory: int, throughput: Throughput) -> Layout:
    """Returns the fastest layout that `compute` allows and that fits a device, or else the smallest."""

    def fits(layout: Layout) -> bool:
        return footprint.fits(layout, memory)

    def seconds(layout: Layout) -> float:
        gathering = sampling_gathers(footprint, layout, memory) * gathering_seconds(
            footprint, layout, throughput
        )
        return step_time(footprint, layout, throughput).total + gathering

    leanest = [_made_to_fit(footprint, layout, fits) for layout in _leanest(footprint)]
    best = None
    fitting = list(filter(fits, leanest))
    for lean in fitting:
        if any(_is_preferred(other, lean) for other in fitting):
            continue
        sizes = _micro_batch_sizes(footprint, lean, throughput)
        halved = dict.fromkeys(max(sizes[0], sizes[-1] >> times) for times in range(sizes[-1].bit_length()))
        sized = filter(fits, (replace(lean, micro_batch_size=size) for size in halved))
        layout = min((_least_recomputing(footprint, each, fits) for each in sized), key=seconds)
        too_many = bisect_left(sizes, True, key=lambda size: not fits(replace(layout, micro_batch_size=size)))
        layout = replace(layout, micro_batch_size=sizes[too_many - 1])
        if best is None or seconds(layout) < WORTH_IT * seconds(best):
            best = layout
    return best or min(leanest, key=lambda layout: footprint.need(layout).device)


def _leanest(footprint: "Footprint") -> Iterator[Layout]:
    """Yields each sharding and offload that is allowed, with as few activations as a device can keep."""
    compute = footprint.settings.compute
    offloads = (False, True) if footprint.on_gpu else (False,)  # a CPU has only the one memory
    recompute, size = compute.gradient_checkpointing is not False, compute.micro_batch_size or 1
    for offload in offloads if compute.offload is None else (compute.offload,):
        for sharding in SHARDINGS if compute.sharding == "auto" else (compute.sharding,):
            layout = Layout(sharding, offload, recompute, size)
            if not _is_candidate(footprint, layout):
                continue
            # Each node's host would need room for all of a whole model's optimizer.
            too_large = offload and footprint.settings.method == "full"
            if layout.gathers_by_layer and 1 < footprint.nodes < footprint.ranks and not too_large:
                yield replace(layout, replicas=footprint.nodes)
            yield layout


def _is_candidate(footprint: "Footprint", layout: Layout) -> bool:
    settings = footprint.settings
    if layout.offload and not layout.shards_optimizer:
        return False
    if settings.compute.sharding != "auto":
        return True
    if layout.shards_optimizer and footprint.ranks == 1 and not layout.offload:
        return False
    if layout.gathers_by_module:
        return settings.method != "qlora" and can_shard(settings, footprint.shape)
    return not (layout.shards_weights and footprint.shape.stored_bits)


def _is_preferred(layout: Layout, other: Layout) -> bool:
    """Tells whether a layout that fits rules out another, whatever their estimated times.

    Shards stay within a node if they can, and weights on the devices, since the host may lack room for them.
    """
    if other.offload and other.shards_weights and not layout.offload:
        return True
    return (layout.sharding, layout.offload) == (
        other.sharding,
        other.offload,
    ) and layout.replicas > other.replicas


def _made_to_fit(footprint: "Footprint", layout: Layout, fits: Callable[[Layout], bool]) -> Layout:
    """Offloads the activations of a layout that doesn't fit without that."""
    possible = footprint.on_gpu and footprint.fast and footprint.settings.compute.offload is not False
    if possible and layout.gradient_checkpointing and not fits(layout):
        return replace(layout, offload_activations=True)
    return layout


def _micro_batch_sizes(footprint: "Footprint", layout: Layout, throughput: Throughput) -> range:
    if asked := footprint.settings.compute.micro_batch_size:
        return range(asked, asked + 1)
    most = footprint.rows_per_rank
    if throughput.on_spot:
        most = min(
            most, int(SPOT_SECONDS / token_seconds(footprint, layout, throughput) / footprint.row_tokens())
        )
    return range(1, max(1, most) + 1)


def _least_recomputing(footprint: "Footprint", layout: Layout, fits: Callable[[Layout], bool]) -> Layout:
    if footprint.settings.compute.gradient_checkpointing is not None or layout.offload_activations:
        return layout

    def recomputing(layers: int) -> Layout:
        some = layers if 0 < layers < footprint.shape.layers else None
        return replace(layout, gradient_checkpointing=layers > 0, checkpointed_layers=some)

    return recomputing(bisect_left(range(footprint.shape.layers), True, key=lambda n: fits(recomputing(n))))
