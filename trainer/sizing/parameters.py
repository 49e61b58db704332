"""Counts the parameters that a run trains, and the bytes of those that it leaves alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainer.sizing.model_shape import Matrix, ModelShape
from trainer.spec import Lora, Settings
from trainer.spec.training import ALL_LINEAR, reaches

SCALES = 1.032  # what 4-bit weights take with their scales, for each bit of their own
ALIGNMENT = 8  # a grouped product needs rows of a multiple of 16 bytes
ROUTERS = "gate", "router"


def with_adapter(shape: ModelShape, adapter: Mapping[str, Any]) -> ModelShape:
    """Reads an adapter_config.json for its size. A pattern of targets is taken for `all-linear`."""
    modules, rows = adapter.get("target_modules") or (), adapter.get("trainable_token_indices") or ()
    names = (
        [ALL_LINEAR] if isinstance(modules, str) else [*modules, *(adapter.get("target_parameters") or ())]
    )
    lora = Lora(
        rank=adapter.get("r", 8),
        dropout=adapter.get("lora_dropout", 0),
        targets=tuple(sorted({name.removesuffix(".weight") for name in names})) or (ALL_LINEAR,),
        dora=bool(adapter.get("use_dora")),
        modules_to_save=adapter.get("modules_to_save") or (),
    )
    patterns = adapter.get("rank_pattern") or {}
    return replace(
        shape,
        adapter=lora,
        token_rows=len(max(rows.values()) if isinstance(rows, dict) else rows),
        expert_rank=next(
            (r for key, r in patterns.items() if key.endswith(r"experts\.down_proj")), lora.rank
        ),
    )


def under_earlier_rules(settings: Settings, shape: ModelShape) -> ModelShape:
    """Returns the shape for a run that began with its experts in 16 bits, each with the whole rank."""
    return replace(shape, quantises_experts=False, expert_rank=shape.expert_rank or settings.lora.rank)


def expert_rank(lora: Lora, experts_per_token: int) -> int:
    """Under `all-linear`, a token's experts together have the rank that one dense layer has."""
    if lora.targets != (ALL_LINEAR,) or not experts_per_token:
        return lora.rank
    return max(1, lora.rank // experts_per_token)


def continuing(earlier: Settings, shape: ModelShape) -> ModelShape:
    """Returns the shape of the result of a run that starts from `shape`."""
    if earlier.method == "full":
        return replace(shape, adapter=None, token_rows=0, expert_rank=None)
    return replace(shape, adapter=shape.adapter or earlier.lora, token_rows=token_rows(earlier, shape))


def token_rows(settings: Settings, shape: ModelShape) -> int:
    """Counts the single rows that the adapter holds of each table."""
    if shape.adapter and settings.method != "full":
        return shape.token_rows
    return len(settings.special_tokens) * settings.trains_token_rows


def can_shard(settings: Settings, shape: ModelShape) -> bool:
    """ZeRO-3 takes neither quantised weights nor PEFT's single rows."""
    return not (shape.stored_bits or token_rows(settings, shape))


def adapted(settings: Settings, shape: ModelShape) -> list[Matrix]:
    """Returns the matrices that get an adapter."""
    if settings.method == "full":
        return []
    lora, family = shape.adapter or settings.lora, shape.family
    routers = {each for each in shape.matrices if each.name.rpartition(".")[2] in ROUTERS}
    left_out = set() if family.architecture.adapts_routers else routers
    if (lora.dropout or lora.dora) and shape.expert_parameters:
        left_out = routers | {each for each in shape.matrices if each.experts}
    left_out = left_out | _saved(lora, shape)
    possible = [m for m in shape.matrices if m not in left_out and not m.name.endswith(family.unadapted)]
    targets = [".".join(target.split(".")[-2:]) for target in lora.targets]
    named = [each for each in possible if any(reaches(target, f".{each.name}") for target in targets)]
    return named or possible


def trained_parameters(settings: Settings, shape: ModelShape) -> int:
    if settings.method == "full":
        return shape.parameters - (0 if settings.images.train_tower else shape.tower_parameters)
    lora = shape.adapter or settings.lora
    count = shape.tower.adapter_parameters(lora.rank) if shape.tower and settings.images.train_tower else 0
    for each in adapted(settings, shape):
        count += _adapter_parameters(each, lora, shape)
        count += each.copies * each.outputs * lora.dora
    count += sum(each.copies * each.inputs * each.outputs for each in _saved(lora, shape))
    rows = [shape.vocabulary if each else token_rows(settings, shape) for each in lora.saves_tables]
    return count + (max(rows) if shape.tied else sum(rows)) * shape.hidden


def _adapter_parameters(matrix: Matrix, lora: Lora, shape: ModelShape, multiple: int = 1) -> int:
    """The rank is padded to a `multiple`."""
    rank = (shape.expert_rank or expert_rank(lora, shape.experts_per_token)) if matrix.experts else lora.rank
    if (
        matrix.name == "experts.gate_up_proj"
        and shape.family.architecture.adapts_routers
        and rank == lora.rank
    ):
        rank *= 2  # as PEFT does
    return matrix.copies * (rank + -rank % multiple) * (matrix.inputs + matrix.outputs)


def _saved(lora: Lora, shape: ModelShape) -> set[Matrix]:
    """Norms and biases aren't counted: they are small beside any adapter."""
    names = {name.rpartition(".")[2] for name in lora.modules_to_save}
    return {each for each in shape.matrices if not names.isdisjoint(each.name.split("."))}


def frozen_bytes(settings: Settings, shape: ModelShape, width: int) -> float:
    """Sizes the weights under an adapter, and the largest that is unpacked at a time.

    Quantisation leaves the embeddings as they are, and experts that lack transformers' interface.
    """
    bits = shape.stored_bits or (4 if settings.method == "qlora" else None)
    if not bits:
        return shape.parameters * width
    whole, packed = shape.embedding_parameters, list(shape.matrices)
    if not shape.stored_bits and (shape.family.architecture.folds_experts or not shape.quantises_experts):
        whole, packed = whole + shape.expert_parameters, [each for each in packed if not each.experts]
    unpacked = max((each.inputs * each.outputs * (each.experts or 1) for each in packed), default=0)
    return (shape.parameters - whole) * bits / 8 * SCALES + (whole + unpacked) * width


def copied_parameters(settings: Settings, shape: ModelShape, recomputed: int) -> int:
    """Counts the copies that a forward pass makes: of the experts' adapters, and of tables with trained rows.

    Where PEFT folds an adapter into the experts, it copies their weights instead.
    The backward pass keeps those of the layers that aren't `recomputed`, and makes a gradient of one's size.
    """
    stacked = [each for each in adapted(settings, shape) if each.experts]
    if shape.family.architecture.folds_experts:
        experts = sum(each.copies * each.inputs * each.outputs for each in stacked)
    else:
        lora = shape.adapter or settings.lora
        experts = sum(_adapter_parameters(each, lora, shape, ALIGNMENT) for each in stacked)
    layers = max((each.copies // each.experts for each in shape.matrices if each.experts), default=1)
    kept = max(1, layers * (shape.layers - recomputed) // shape.layers)
    tables = 3 * shape.vocabulary * shape.hidden if token_rows(settings, shape) else 0
    return experts // layers * (kept + 1) + tables
