"""Saves the trained model as a folder that plain PEFT or transformers loads, and checks it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

from trainer.distributed import ranks, sharding
from trainer.internals.transformers import loading_whole
from trainer.model.origin import Origin
from trainer.model.processor import copy_processor
from trainer.runs import integrity
from trainer.runs.folder import MODEL, MODEL_CARD, PROMPTS
from trainer.storage.base import RunStorage
from trainer.tokenize.image_encoder import ImageEncoder


def export(
    model: Any,
    tokenizer: Any,
    card: ModelCard,
    dtype: torch.dtype,
    place: RunStorage,
    scratch: Path,
    origin: Origin | None = None,
    image_encoder: ImageEncoder | None = None,
    prompts: Path | None = None,
) -> integrity.Checksums:
    """Writes the run's `model/` folder, with the processor of `origin`. Every rank must call this."""
    weights = _gather(model, torch.float32 if isinstance(model, PeftModel) else dtype)

    def write() -> integrity.Checksums:
        staging = scratch / "model"
        with loading_whole():
            (_save_adapter if isinstance(model, PeftModel) else _save_model)(model, weights, staging)
        tokenizer.save_pretrained(staging)
        if origin:
            copy_processor(origin, staging)
        if image_encoder:
            image_encoder.save_options(staging)
        if prompts:
            shutil.copyfile(prompts, staging / PROMPTS)
        card.save(staging / MODEL_CARD)
        place.remove_all(MODEL)  # of an attempt that got no further
        place.put_all(MODEL, staging)
        return integrity.checksums(staging)

    return ranks.on_first(write)


def _gather(model: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Gathers what is to be saved in rank 0's host memory. Tied weights stay one tensor."""
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for parameter in model.parameters():
        if parameter.requires_grad or not isinstance(model, PeftModel):
            with sharding.gathered(parameter):
                if ranks.rank() == 0:
                    copies[parameter] = parameter.detach().to("cpu", dtype, copy=True)
    named = model.named_parameters(remove_duplicate=False)
    return {name: copies[parameter] for name, parameter in named if parameter in copies}


def _save_adapter(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    options = {"state_dict": weights, "save_embedding_layers": False}
    model.save_pretrained(folder, selected_adapters=["default"], **options)
    expected = get_peft_model_state_dict(model, **options)  # type: ignore[arg-type]
    _require_same(expected, load_peft_weights(str(folder), device="cpu"))


def _save_model(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    buffers = {name: value.cpu() for name, value in model.state_dict().items() if name not in weights}
    model.config.use_cache = True  # training turned it off
    model.save_pretrained(folder, state_dict=buffers | weights)
    model.config.dtype = next(iter(weights.values())).dtype  # ddp trains bf16 models through fp32 weights
    model.config.save_pretrained(folder)
    loaded = type(model).from_pretrained(folder)
    _require_same(weights, dict(loaded.named_parameters(remove_duplicate=False)))


def _require_same(trained: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor]) -> None:
    for name, weight in trained.items():
        if name not in loaded or not weight.numel() or not torch.equal(weight, loaded[name].to(weight.dtype)):
            raise RuntimeError(f"the saved model doesn't give back the trained {name}")
