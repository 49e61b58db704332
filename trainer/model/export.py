"""Saves the trained model as a folder that plain PEFT or transformers loads, and checks it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

from trainer.card.card import card_for
from trainer.distributed import ranks, sharding
from trainer.internals.transformers import loading_whole
from trainer.model.origin import StartingModel, copy_processor
from trainer.model.plan import ExecutionPlan
from trainer.model.trained import saved_model
from trainer.runs import integrity
from trainer.runs.folder import MODEL, MODEL_CARD, PROMPTS
from trainer.spec import Recipe
from trainer.storage.base import RunStorage
from trainer.tokenize import TokenizedDataset


class ModelExporter:
    """The writer of a run's `model/` folder: the weights, the tokenizer, the processor and the model card."""

    def __init__(
        self,
        recipe: Recipe,
        plan: ExecutionPlan,
        origin: StartingModel,
        model: Any,
        tokenizer: Any,
        data: TokenizedDataset,
        storage: RunStorage,
        scratch: Path,
    ) -> None:
        self.origin, self.model, self.tokenizer, self.data = origin, model, tokenizer, data
        self.storage, self.staging = storage, scratch / MODEL
        self.dtype = torch.float32 if isinstance(model, PeftModel) else plan.dtype
        self.described = saved_model(recipe, origin, model, tokenizer, plan.precision, data.folder)

    def save(self, step: int) -> None:
        """Saves the model as it is now, which is as of `step`. Every rank must call this."""
        card, weights = card_for(self.described, step), _gather(self.model, self.dtype)
        ranks.on_first(lambda: self._write(weights, card))

    def save_card(self, step: int, result: dict[str, Any]) -> None:
        """Replaces the card with one that has the result. Call it on the first rank."""
        card_for(self.described, step, result).save(self.staging / MODEL_CARD)
        self.storage.put(f"{MODEL}/{MODEL_CARD}", self.staging / MODEL_CARD)

    def _write(self, weights: dict[str, torch.Tensor], card: ModelCard) -> None:
        model, staging = self.model, self.staging
        with loading_whole():
            (_save_adapter if isinstance(model, PeftModel) else _save_model)(model, weights, staging)
        self.tokenizer.save_pretrained(staging)
        copy_processor(self.origin, staging)
        if self.data.image_encoder:
            self.data.image_encoder.save_options(staging)
        shutil.copyfile(self.data.folder / PROMPTS, staging / PROMPTS)
        card.save(staging / MODEL_CARD)
        self.storage.remove_all(MODEL)  # of an attempt that got no further
        self.storage.put_all(MODEL, staging)
        self.storage.folder.add_to_description({integrity.MODEL_FILES: integrity.checksums(staging)})


def _gather(model: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Gathers what is to be saved in rank 0's host memory. Tied weights stay one tensor."""
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for parameter in model.parameters():
        if parameter.requires_grad or not isinstance(model, PeftModel):
            with sharding.gathered(parameter) as whole:
                if ranks.rank() == 0:
                    copies[parameter] = whole.detach().to("cpu", dtype, copy=True)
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
    loaded = type(model).from_pretrained(folder, use_kernels=False)
    _require_same(weights, dict(loaded.named_parameters(remove_duplicate=False)))


def _require_same(trained: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor]) -> None:
    for name, weight in trained.items():
        if name not in loaded or not weight.numel() or not torch.equal(weight, loaded[name].to(weight.dtype)):
            raise RuntimeError(f"the saved model doesn't give back the trained {name}")
