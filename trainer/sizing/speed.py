"""Estimates how long a step takes under a layout, from its arithmetic and its traffic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.sizing.model_shape import ModelShape
from trainer.spec import Settings

if TYPE_CHECKING:
    from trainer.sizing.layout import Layout
    from trainer.sizing.memory import Footprint

BUSY = 0.7  # the share of a device's matrix rate that a pass through the model reaches
# What the host takes to launch one layer, forward and backward, however few the tokens.
LAYER_SECONDS = {"plain": 0.004, "fast": 0.0025, "sharded weights": 0.008}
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


def step_time(footprint: "Footprint", layout: "Layout", throughput: Throughput) -> StepTime:
    shape, ranks, width, trained = footprint.shape, footprint.ranks, footprint.width, footprint.trained
    tokens, budget = footprint.rows_per_rank * footprint.mean_tokens, footprint.token_budget(layout)
    needed = tokens / budget if budget else footprint.rows_per_rank / layout.micro_batch_size
    micro_batches = min(math.ceil(needed), footprint.rows_per_rank)
    path = "sharded weights" if layout.shards_weights else "fast" if footprint.fast else "plain"
    launched = micro_batches * (shape.layers + layout.recomputed(shape.layers) / 2)
    gathers = micro_batches * (passes(footprint.settings) - (footprint.settings.method == "full"))
    if layout.shards_weights:  # each pass gathers the weights, and each micro-batch scatters its gradients
        sent = width * (gathers * shape.parameters + micro_batches * trained)
    elif layout.shards_optimizer:  # each micro-batch sums its gradients, and the step gathers the weights
        sent = width * trained * (2 * micro_batches + 1)
    else:  # a sum over the ranks sends everything twice
        sent = 2 * 4 * trained
    moved = 4 * trained * (micro_batches + 1) + layout.shards_weights * gathers * width * shape.parameters
    return StepTime(
        computing=tokens * token_seconds(footprint, layout, throughput),
        launching=launched * LAYER_SECONDS[path],
        sending=sent * (ranks - 1) / ranks / throughput.bandwidth,
        offloading=layout.offload * (moved / HOST_LINK + trained / HOST_UPDATES) / ranks,
    )
