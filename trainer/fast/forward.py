"""Puts the fast path behind the one call with which TRL's trainers score a batch, `fused_lm_head=True`."""

import ctypes
import sys
from collections.abc import Collection
from functools import wraps
from types import MethodType
from typing import Any

import torch
from peft import PeftModel
from trl.trainer.utils import FusedCausalLMOutput

from trainer.datasets.rows import IGNORED
from trainer.distributed import ranks
from trainer.fast.attention import ALL_AT_ONCE, keep_rows_apart
from trainer.fast.head import FusedHead
from trainer.fast.layers import fuse_layers
from trainer.fast.linear import computed_in, take_over_trained_layers
from trainer.fast.lora import fuse_adapters
from trainer.fast.packing import PackedBatch, pack
from trainer.internals.trl import chunked_scores
from trainer.sizing.memory import HEAP_BLOCK

# oneDNN and cuBLAS choose a kernel for each shape that they meet, so shapes should repeat.
MULTIPLE = 32
ROW_MULTIPLE = {"cpu": 1, "cuda": 128}  # where attention goes row by row


def speed_up(
    model: Any,
    attention: str,
    native: bool,
    own_head: bool,
    multiple: int | None = None,
    temperature: float = 1.0,
    proven: Collection[str] = (),
) -> None:
    """Patches a model that a trainer of TRL has set up.

    `native` takes our kernels for a CPU, and `proven` names those for a GPU. `own_head` gives only what SFT
    and GRPO read, and needs the `temperature` that TRL's head was given.

    In place of padded rows the call also takes `packed`, and then returns a score for each label in turn.
    """
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    text = model.get_decoder() if model.config.get_text_config() is not model.config else model
    keep_rows_apart(text, attention)
    if "lora" in proven or not ranks.on_gpu():
        fuse_adapters(text, native)
    fuse_layers(text, native, proven)
    if native:
        take_over_trained_layers(text)
    trl_forward = model.forward

    @wraps(type(model).forward)  # `generate` reads the signature
    def forward(_: Any, *arguments: Any, **inputs: Any) -> Any:
        if not inputs.get("fused_lm_head"):
            return trl_forward(*arguments, **inputs)
        packed = inputs.get("packed") or pack_for(attention, multiple, inputs)
        if own_head:
            scores = _own_scores(model, packed, temperature, native)
        else:
            scores = _trl_scores(model, trl_forward, packed)
        scores = {name: values[: len(packed.places)] for name, values in scores.items()}
        loss = -scores["log_probs"].sum() / max(1, len(packed.places))
        if "packed" in inputs:
            return FusedCausalLMOutput(loss=loss, **scores)
        labelled = inputs["labels"][:, 1:] != IGNORED
        per_token = {name: _unpack(values, packed, labelled.shape) for name, values in scores.items()}
        return FusedCausalLMOutput(loss=loss, label_mask=labelled, **per_token)

    model.forward = MethodType(forward, model)


def pack_for(
    attention: str, multiple: int | None, rows: dict[str, Any], device: torch.device | None = None
) -> PackedBatch:
    """Packs padded rows for a kind of attention, onto `device` or where they are."""
    ids, device = rows["input_ids"], device or rows["input_ids"].device
    row_multiple = 1 if attention in ALL_AT_ONCE else ROW_MULTIPLE[device.type]
    return pack(ids, rows["attention_mask"], rows["labels"], multiple or MULTIPLE, row_multiple, device)


def _inputs(packed: PackedBatch) -> dict[str, Any]:
    return {
        "input_ids": packed.input_ids,
        "position_ids": packed.position_ids,
        "attention_mask": packed.input_ids.new_empty(1, 1, 0, 0),  # four dimensions pass for a finished mask
        "use_cache": False,
        "packed": packed,
    }


def _own_scores(model: Any, packed: PackedBatch, temperature: float, native: bool) -> dict[str, torch.Tensor]:
    hidden = model.base_model(**_inputs(packed)).last_hidden_state[0].index_select(0, packed.predictors)
    config = model.config.get_text_config()
    hidden = (hidden / (getattr(config, "logits_scaling", 1) * temperature)).to(computed_in(hidden))
    cap = float(getattr(config, "final_logit_softcapping", None) or 0) / temperature
    weight = model.get_output_embeddings().weight
    if native:
        scores = FusedHead.apply(hidden, weight, packed.targets, cap, torch.is_grad_enabled())
    else:  # TRL's kernel, but not through its head, which waits for a GPU to find the labels
        scores = chunked_scores(hidden, weight, packed.targets, cap)
    return dict(zip(("log_probs", "entropy", "is_top1"), scores, strict=True))


def _trl_scores(model: Any, trl_forward: Any, packed: PackedBatch) -> dict[str, torch.Tensor]:
    def keep_predictors(_module: object, _inputs: object, output: Any) -> None:
        output.last_hidden_state = output.last_hidden_state.index_select(1, packed.predictors)

    with model.base_model.register_forward_hook(keep_predictors):
        scores = trl_forward(**_inputs(packed), shift_labels=packed.targets[None], fused_lm_head=True)
    return {
        name: values[0] for name, values in scores.items() if name not in ("loss", "label_mask", "aux_loss")
    }


def _unpack(values: torch.Tensor, packed: PackedBatch, shape: torch.Size) -> torch.Tensor:
    placed = values.new_zeros(shape.numel()).index_copy(0, packed.places, values)
    return placed.view(shape)


M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's
NEVER = -1


def keep_freed_memory() -> None:
    """Tensors above HEAP_BLOCK are still mapped one by one, and rely on `THP_MEM_ALLOC_ENABLE`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, NEVER)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, HEAP_BLOCK)
