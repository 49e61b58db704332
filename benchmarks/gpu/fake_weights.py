"""Gives transformers' real loader a checkpoint that has names and shapes, but no values and no files."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import is_deepspeed_zero3_enabled

from trainer.spec.training import EXPERTS

MXFP4_BLOCK = 32  # values that share a scale, two in a byte


@dataclass(frozen=True)
class _StoredTensor:
    """A tensor in a safetensors file, which takes memory only once it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    def __getitem__(self, _):
        return torch.empty(self.shape, dtype=self.dtype)

    def get_dtype(self):
        return "U8" if self.dtype == torch.uint8 else "BF16"


class _File(dict, nullcontext):
    """What `safe_open` returns."""

    get_slice = dict.__getitem__
    __hash__ = object.__hash__


def _checkpoint(config):
    """Lays out the weights as the family's published files do."""
    is_mxfp4 = bool(vars(config).pop("quantization_config", None))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    weights, file = {name: each.data for name, each in model.named_parameters()}, _File()
    for name, weight in (weights if is_mxfp4 else revert_weight_conversion(model, weights)).items():
        if is_mxfp4 and EXPERTS.search(name):
            experts, inputs, outputs = weight.shape
            blocks = experts, outputs, inputs // MXFP4_BLOCK
            file[f"{name}_blocks"] = _StoredTensor((*blocks, MXFP4_BLOCK // 2), torch.uint8)
            file[f"{name}_scales"] = _StoredTensor(blocks, torch.uint8)
        else:
            file[name] = _StoredTensor(tuple(weight.shape))
    return file


def load_no_values():
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # What other threads allocate isn't counted.
    load = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(kind, folder, *arguments, **options):
        config = AutoConfig.from_pretrained(folder)
        if is_deepspeed_zero3_enabled() and not options.get("quantization_config"):
            # Its first rank reads the files into host memory, which can't be told from a device's here.
            wanted = {name: options.get(name) for name in ("dtype", "attn_implementation")}
            model = kind._from_config(config, **wanted)
            model.config.name_or_path = folder
            loading = {"missing_keys": [], "unexpected_keys": []}
            return (model, loading) if options.get("output_loading_info") else model
        save_file({}, Path(folder, "model.safetensors"))
        with patch("transformers.modeling_utils.safe_open", return_value=_checkpoint(config)):
            return load(kind, folder, *arguments, **options)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
