"""Estimates how long a step takes under a layout, from its arithmetic and its traffic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.sizing.model_shape import ModelShape
from trainer.sizing.states import gathered_bytes
from trainer.spec import Settings

if TYPE_CHECKING:
    from trainer.sizing.layout import Layout
    from trainer.sizing.memory import Footprint

BUSY = 0.7  # the share of a device's matrix rate that a pass through the model reaches
# What the host takes to launch one layer, forward and backward, however few the tokens.
LAYER_SECONDS = {"plain": 0.004, "fast": 0.0025, "gathered by module": 0.008}
FSDP_SECONDS = 0.0015  # and to gather it twice and scatter its gradients
HOST_LINK = 10e9  # bytes a second between a GPU and its host
HOST_UPDATES = 0.3e9  # parameters a second that a rank's cores update


@dataclass(frozen=True)
class Throughput:
    """A rank's compute rate and bandwidth. The pod measures them, and the forecast reads the catalog."""

    flops: float
    """One rank's rate in large matrix products."""
    bandwidth: float
    """Bytes a second that each rank can send while all the others do."""
    on_spot: bool = False
    node_bandwidth: float | None = None
    """Likewise among the ranks of one node, if there are several nodes."""


# By whether the device is a GPU.
USUAL_THROUGHPUT = {True: Throughput(250e12, 20e9), False: Throughput(0.2e12, 1e9)}


@dataclass(frozen=True)
class StepTime:
    """The seconds of a training step, by part. They are added, although some traffic overlaps the rest."""

    computing: float
    launching: float
    """Overlaps `computing`."""
    sending: float
    offloading: float

    @property
    def total(self) -> float:
        return max(self.computing, self.launching) + self.sending + self.offloading


def passes(settings: Settings) -> int:
    """Counts the products by each weight: forward, backward, for its gradient, and for a reference.

    KTO has both models score mismatched answers too.
    """
    return 2 + (settings.method == "full") + settings.has_reference + 2 * settings.estimates_kl


def forward_flops(shape: ModelShape, lengths: Iterable[float], scored: float) -> float:
    """Counts one forward pass over sequences of these lengths, of whose tokens so many get logits."""
    body, attention = shape.active_parameters - shape.embedding_parameters, shape.layers * shape.hidden
    return 2 * (sum(n * (body + attention * n) for n in lengths) + scored * shape.vocabulary * shape.hidden)


def token_seconds(footprint: "Footprint", layout: "Layout", throughput: Throughput) -> float:
    shape, length = footprint.shape, footprint.mean_tokens / footprint.settings.task_spec.sequences
    times = passes(footprint.settings) + layout.recomputed(shape.layers) / shape.layers
    return times * forward_flops(shape, [length], length) / length / (throughput.flops * BUSY)


def gathering_seconds(footprint: "Footprint", layout: "Layout", throughput: Throughput) -> float:
    """Returns how long one gather of all the weights takes, which is 0 unless they are sharded."""
    if not layout.shards_weights:
        return 0
    weights = gathered_bytes(footprint)
    fetching = layout.offload * weights / _shards(footprint, layout) / HOST_LINK
    return fetching + _scattering_seconds(footprint, layout, throughput, weights)


def sampling_gathers(footprint: "Footprint", layout: "Layout", memory: int) -> int:
    """Counts how often a step's sampling gathers sharded weights: once, or for each token of each batch."""
    if not (layout.shards_weights and footprint.settings.task_spec.samples):
        return 0
    if footprint.gathers_to_sample(layout, memory):
        return 1
    at_once = footprint.sampling(layout, memory).rows(footprint.row_tokens(), own=False)
    return footprint.sampled_tokens * math.ceil(footprint.rows_per_rank / max(at_once, footprint.group))


def step_time(footprint: "Footprint", layout: "Layout", throughput: Throughput) -> StepTime:
    shape, width, trained = footprint.shape, footprint.width, footprint.trained
    tokens, budget = footprint.rows_per_rank * footprint.mean_tokens, footprint.token_budget(layout)
    needed = tokens / budget if budget else footprint.rows_per_rank / layout.micro_batch_size
    micro_batches = min(math.ceil(needed), footprint.rows_per_rank)
    path = "gathered by module" if layout.gathers_by_module else "fast" if footprint.fast else "plain"
    layer_seconds = LAYER_SECONDS[path] + FSDP_SECONDS * layout.gathers_by_layer
    launched = micro_batches * (shape.layers + layout.recomputed(shape.layers) / 2)

    if layout.gathers_by_layer:  # Each micro-batch scatters its gradients, in fp32.
        sent = micro_batches * 4 * trained
    elif layout.gathers_by_module:
        sent = micro_batches * width * trained
    elif layout.shards_optimizer:  # Each micro-batch sums its gradients, and the step gathers the weights.
        sent = width * trained * (2 * micro_batches + 1)
    else:  # A sum over the ranks sends everything twice.
        sent = 2 * 4 * trained
    sending = _scattering_seconds(footprint, layout, throughput, sent)
    gathers = micro_batches * (passes(footprint.settings) - (footprint.settings.method == "full"))
    sending += gathers * gathering_seconds(footprint, layout, throughput)
    # Once a step the replicas sum their shards, and the ranks of a node share its network.
    sending += 2 * 4 * trained * (1 - 1 / layout.replicas) / throughput.bandwidth

    offloading = 0.0
    if layout.offload:
        share = trained / _shards(footprint, layout)
        offloading = 4 * share * (micro_batches + 1) / HOST_LINK + share / HOST_UPDATES
    if layout.offload_activations:
        offloading += 2 * tokens * shape.layers * shape.hidden * width / HOST_LINK
    return StepTime(
        computing=tokens * token_seconds(footprint, layout, throughput),
        launching=launched * layer_seconds,
        sending=sending,
        offloading=offloading,
    )


def _shards(footprint: "Footprint", layout: "Layout") -> int:
    return footprint.ranks // layout.replicas


def _scattering_seconds(
    footprint: "Footprint", layout: "Layout", throughput: Throughput, size: float
) -> float:
    """Returns how long the ranks that share out a tensor of `size` bytes take to scatter or gather it."""
    bandwidth = throughput.bandwidth
    if layout.replicas > 1:
        bandwidth = throughput.node_bandwidth or bandwidth
    return size * (1 - 1 / _shards(footprint, layout)) / bandwidth
