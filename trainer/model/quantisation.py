"""Quantises a model's weights to four bits, for QLoRA."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig

from trainer.internals.bitsandbytes import mend_unpacking_on_cpu


def quantisation(dtype: torch.dtype) -> BitsAndBytesConfig:
    """Returns QLoRA's settings, and sees to it that weights which are packed by them unpack rightly."""
    mend_unpacking_on_cpu()
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def keep_four_bits_trainable(model: Any) -> None:
    """On a CPU with AVX-512, the first evaluation would repack the weights into a form that can't train."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
