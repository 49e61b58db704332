"""How much of a device's memory a run needs, and the fastest settings that fit. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainer.recipe import Settings
from trainer.recipe.trl import COMPLETION_TOKENS, GROUP_SIZE

USABLE_SHARE = 0.85  # the rest goes to the CUDA context, communication buffers and fragmentation
LOSS_BYTES = 2**30  # TRL computes the logits in tiles, so their size doesn't grow with the batch


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    embedding_parameters: int
    layers: int
    hidden: int
    intermediate: int


@dataclass(frozen=True)
class Layout:
    """How a run is put on its devices."""

    sharding: str
    offload: bool
    gradient_checkpointing: bool
    micro_batch_size: int


def row_tokens(settings: Settings) -> int:
    """The most that the model is given of one row: a pair has two sides, and a prompt gets a completion."""
    length = settings.train.max_length
    sampled: int = settings.trl_arguments.get("max_completion_length", COMPLETION_TOKENS)
    return {"sft": length, "dpo": 2 * length, "grpo": length + sampled}[settings.task]


def bytes_needed(settings: Settings, shape: ModelShape, layout: Layout, ranks: int, precision: str) -> int:
    """An estimate of one device's peak, with rows of the greatest length."""
    width = 4 if precision == "fp32" else 2
    states = _state_bytes(settings, shape, layout, ranks, width)
    return int(states + _activation_bytes(settings, shape, layout, width) + LOSS_BYTES)


def choose_layout(settings: Settings, shape: ModelShape, memory: int, ranks: int, precision: str) -> Layout:
    """The fastest layout that `compute` allows and that fits; if none fits, the one that needs least."""

    def fits(layout: Layout) -> bool:
        return bytes_needed(settings, shape, layout, ranks, precision) <= memory * USABLE_SHARE

    layouts = list(_fastest_first(settings, ranks))
    layout = next(filter(fits, layouts), layouts[-1])
    if not settings.compute.micro_batch_size:
        completions = (
            settings.trl_arguments.get("num_generations", GROUP_SIZE) if settings.task == "grpo" else 1
        )
        most = -(-settings.train.global_batch_size // ranks) * completions
        while layout.micro_batch_size < most and fits(
            larger := replace(layout, micro_batch_size=layout.micro_batch_size + 1)
        ):
            layout = larger
    return layout


def _fastest_first(settings: Settings, ranks: int) -> Iterator[Layout]:
    compute = settings.compute
    for offload in (False, True) if compute.offload is None else (compute.offload,):
        for sharding in ("ddp", "zero2", "zero3") if compute.sharding == "auto" else (compute.sharding,):
            impossible = (sharding == "ddp" and offload) or (
                sharding == "zero3" and settings.method == "qlora"
            )
            pointless = compute.sharding == "auto" and sharding != "ddp" and ranks == 1 and not offload
            if not (impossible or pointless):
                for recompute in False, True:
                    if compute.gradient_checkpointing in (None, recompute):
                        yield Layout(sharding, offload, recompute, compute.micro_batch_size or 1)


def _state_bytes(settings: Settings, shape: ModelShape, layout: Layout, ranks: int, width: int) -> float:
    """Weights, gradients and the optimizer's state."""
    full = settings.method == "full"
    adapter = settings.lora.rank * shape.layers * (11 * shape.hidden + 3 * shape.intermediate)
    trained = shape.parameters if full else adapter
    frozen: float = 0 if full else shape.parameters * width
    if settings.method == "qlora":  # four bits and their scales; the embeddings aren't quantised
        frozen = (shape.parameters - shape.embedding_parameters) * 0.53 + shape.embedding_parameters * width
    if full and (settings.task == "dpo" or settings.trl.get("beta")):  # the reference model
        frozen += shape.parameters * (4 if layout.sharding == "ddp" else width)
    moments = 2 if settings.train.optimizer == "adamw-8bit" else 8
    if layout.sharding == "ddp":  # fp32 weights and gradients, autocast's copy, and DDP's buckets
        return frozen + trained * (4 + 4 + moments + (2 if width == 2 else 0) + (4 if ranks > 1 else 0))
    weights = frozen + trained * width
    if layout.sharding == "zero3":  # the embeddings and two layers are whole at a time
        whole = (shape.embedding_parameters + 2 * shape.parameters / shape.layers) * width
        weights = whole + (0 if layout.offload else weights / ranks)
    return weights + (0 if layout.offload else trained * (4 + 4 + moments) / ranks)


def _activation_bytes(settings: Settings, shape: ModelShape, layout: Layout, width: int) -> float:
    """What the backward pass keeps, with an attention kernel that stores no matrix of scores."""
    tokens = layout.micro_batch_size * row_tokens(settings)
    layer = (16 * shape.hidden + 4 * shape.intermediate) * width
    if layout.gradient_checkpointing:
        return tokens * (shape.layers * shape.hidden * 4 + 2 * layer)
    return tokens * (shape.layers + 1) * layer
