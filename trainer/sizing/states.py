"""Sizes a rank's weights, gradients and optimizer state under each sharding."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.sizing.parameters import SCALES, frozen_bytes, token_rows

if TYPE_CHECKING:
    from trainer.sizing.layout import Layout
    from trainer.sizing.memory import Footprint

OFFLOAD_BUFFERS = 4  # bytes for each trained parameter, through which ZeRO passes gradients and weights
# ZeRO-2 gives a rank one tensor for each group of parameters, whose elements bitsandbytes counts in 32 bits.
LARGEST_GROUP = 2**31 - 2**20
ZERO_3_AT_ONCE = 10**9  # parameters that it keeps gathered, and that it updates at a time
FSDP_LAYERS = 3  # the one that runs, and the buffers into which it and the next one are gathered


@dataclass(frozen=True)
class ModelStates:
    """The bytes that one rank holds whatever its rows: on its device, and offloaded to the host."""

    weights: float
    gradients: float
    optimizer: float
    offloaded: float = 0
    passing: float = 0
    """The part of `weights` and `gradients` that exists only during a pass through the model."""
    updating: float = 0
    """What the optimizer's step takes besides, once the activations and the passing part are gone."""
    embedding: float = 0
    """What is gathered while the tokens are embedded, before there are activations or a passing part."""


def states_of(run: "Footprint", layout: "Layout") -> ModelStates:
    if layout.gathers_by_layer:
        return _under_fsdp(run, layout)
    return _under_zero(run, layout) if layout.shards_optimizer else _under_ddp(run, layout)


def gathered_bytes(run: "Footprint") -> float:
    """Sizes the whole model as sharded ranks gather it, without a reference of its own."""
    if run.settings.method == "full":
        return run.shape.parameters * run.width
    return _packed_bytes(run) + run.trained * run.width


def _packed_bytes(run: "Footprint") -> float:
    """Sizes the frozen weights under an adapter, without scales or an unpacked copy."""
    return frozen_bytes(run.settings, run.shape, run.width) - _beside_packed(run)


def _beside_packed(run: "Footprint") -> float:
    """Sizes what every rank has of quantised weights: all their scales, and the largest one unpacked."""
    if run.settings.method != "qlora" and not run.shape.stored_bits:
        return 0
    scales = frozen_bytes(run.settings, run.shape, width=0) * (1 - 1 / SCALES)
    largest = max(each.inputs * each.outputs * (each.experts or 1) for each in run.shape.matrices)
    return scales + largest * run.width


def _frozen(run: "Footprint", width: int) -> float:
    """In full training, the towers and a reference have so many bytes for each parameter."""
    settings, shape = run.settings, run.shape
    if settings.method != "full":
        return frozen_bytes(settings, shape, run.width)
    return (shape.parameters * (1 + settings.has_reference) - run.trained) * width


def _moments(run: "Footprint", layout: "Layout") -> float:
    if not layout.has_8bit_moments(run.settings.train):
        return 8 * run.trained
    lora = run.shape.adapter or run.settings.lora
    trains_embeddings = run.settings.method == "full" or lora.saves_tables[0]
    return 2 * run.trained + 6 * _table(run) * trains_embeddings  # whose moments keep 32 bits


def _table(run: "Footprint") -> int:
    return run.shape.vocabulary * run.shape.hidden


def _head_gradient(run: "Footprint") -> int:
    """The head's gradient is summed in fp32 apart, and that of the embeddings is made whole."""
    return 4 * _table(run) if run.settings.method == "full" else 0


def _under_ddp(run: "Footprint", layout: "Layout") -> ModelStates:
    """Trained weights are in fp32, with autocast's copy. DDP's buckets hold the gradients once more."""
    weights = _frozen(run, 4) + run.trained * (4 if run.width == 4 else 6)
    gradients = run.trained * (8 if run.ranks > 1 else 4) + _head_gradient(run)
    return ModelStates(weights, gradients, _moments(run, layout), passing=_head_gradient(run))


def _under_zero(run: "Footprint", layout: "Layout") -> ModelStates:
    shape, width, share = run.shape, run.width, run.trained / run.ranks
    weights, offloaded = _frozen(run, width) + run.trained * width, 0.0
    if layout.shards_weights:  # The embeddings and two layers are whole at a time.
        layer = (shape.parameters - shape.embedding_parameters) / shape.layers
        whole = _table(run) + 2 * layer
        if run.on_gpu:
            whole = max(whole, min(shape.parameters, ZERO_3_AT_ONCE + layer))
        offloaded = weights / run.ranks if layout.offload else 0
        weights = whole * width + weights / run.ranks - offloaded
    optimizer = 4 * share + _moments(run, layout) / run.ranks  # with the master weights
    head = _head_gradient(run) * (1 + width / 4)  # It is copied to be sent.
    # A rank's share of the gradients is summed in fp32, and copied for the step, one group at a time.
    if layout.offload:
        offloaded += optimizer + share * (4 + (OFFLOAD_BUFFERS if run.on_gpu else width))
        return ModelStates(weights, head, 0, offloaded, passing=head)
    if not run.on_gpu:
        return ModelStates(weights, 8 * share + head, optimizer, passing=head)
    group = min(share, ZERO_3_AT_ONCE if layout.shards_weights else LARGEST_GROUP)
    return ModelStates(weights, 4 * share + head, optimizer, passing=head, updating=4 * group)


def _under_fsdp(run: "Footprint", layout: "Layout") -> ModelStates:
    shape, width, shards = run.shape, run.width, run.ranks // layout.replicas
    frozen = _frozen(run, width) - _beside_packed(run)
    if run.settings.method == "full":  # Frozen towers are loaded in fp32 with the rest.
        frozen += (shape.parameters - run.trained) * (4 - width)
    weights, gradients = (frozen + 4 * run.trained) / shards, 4 * run.trained / shards
    optimizer, beside = _moments(run, layout) / shards, _beside_packed(run)
    gathered, scattering, embedding = _passing_under_fsdp(run)
    passing = gathered + scattering
    if not layout.offload:
        on_device = weights + beside + gathered, gradients + scattering, optimizer
        return ModelStates(*on_device, passing=passing, embedding=embedding)
    waiting = gradients if layout.replicas > 1 else 0  # on the device, to be summed across nodes
    offloaded = weights + gradients + optimizer
    on_device = beside + gathered, scattering + waiting, 0
    return ModelStates(*on_device, offloaded, passing + waiting, embedding=embedding)


def _passing_under_fsdp(run: "Footprint") -> tuple[float, float, float]:
    """Sizes the weights gathered at a time, the most that buffers and gradients add, and `embedding`."""
    settings, shape, width, table = run.settings, run.shape, run.width, _table(run)
    is_full, lora = settings.method == "full", shape.adapter or settings.lora
    copies = 0  # of the embeddings and the output layer, which PEFT trains beside the originals
    if not is_full:
        copies = max(lora.saves_tables) if shape.tied else sum(lora.saves_tables)
    # The root has the output layer, the towers, and embeddings that are wrapped or shared with a tower.
    has_embeddings = shape.tower_parameters or lora.saves_tables[0] or token_rows(settings, shape)
    tables = 1 + copies + (1 if has_embeddings and not shape.tied else 0)
    root = (tables * table + shape.tower_parameters) * width
    outside_layers = shape.embedding_parameters + copies * table
    layers = gathered_bytes(run) - (outside_layers + shape.tower_parameters) * width
    layers *= FSDP_LAYERS / shape.layers
    # A layer's whole gradients are copied into an fp32 buffer, which lasts until the next is scattered.
    trained = (run.trained - (outside_layers if is_full else copies * table)) / shape.layers
    head = table if is_full or copies else 0  # whose gradient is summed in fp32, and then waits in the root
    in_a_layer = layers + trained * (width + 4) + head * width
    at_the_root = max(root, head * (width + 4))  # It is gathered into a buffer, and copied out of that.
    # The root's buffer lasts until the next unit is copied out of its own.
    embedding = 0 if has_embeddings or shape.tied else 2 * (root + table * width)
    return root + layers, max(in_a_layer, at_the_root) - layers, embedding
