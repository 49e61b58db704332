"""Quantises a model's weights to four bits, for QLoRA."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from trainer.fast.experts import can_quantise, projections, take_over_experts
from trainer.fast.quantised_experts import as_if_unpacked, is_quantised, matrices_of, quantise
from trainer.internals.bitsandbytes import mend_unpacking_on_cpu
from trainer.internals.peft import read_adapted_parameters_with
from trainer.internals.transformers import load_four_bits_with


def quantisation(dtype: torch.dtype, experts: bool = False) -> BitsAndBytesConfig:
    """Returns QLoRA's settings, and sees to it that weights which are packed by them unpack rightly.

    `experts` quantises a mixture's fused experts too.
    """
    mend_unpacking_on_cpu()
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    if experts:
        load_four_bits_with(MixtureQuantizer)
        read_adapted_parameters_with(as_if_unpacked)
        vars(config)["quantises_experts"] = True
    return config


class MixtureQuantizer(Bnb4BitHfQuantizer):
    """transformers' 4-bit quantizer, extended to fused experts where the settings ask for that."""

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        super().preprocess_model(model, dtype, **options)
        if getattr(self.quantization_config, "quantises_experts", False) and not self.pre_quantized:
            for experts in filter(can_quantise, model.modules()):
                experts.quant_states = {}
                take_over_experts(experts)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        owner, _, name = param_name.rpartition(".")
        if is_quantised(experts := model.get_submodule(owner)):
            return name in projections(experts)
        return bool(super().param_needs_quantization(model, param_name, **options))

    def get_quantize_ops(self) -> "QuantiseOnLoad":
        return QuantiseOnLoad(super().get_quantize_ops())  # type: ignore[no-untyped-call]

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for experts in filter(is_quantised, model.modules()):
            for name in projections(experts):
                setattr(experts, name, torch.nn.Parameter(matrices_of(experts, name).to(dtype)))
            del experts.quant_states, experts.forward
        return super().dequantize(model, dtype)  # type: ignore[no-untyped-call]


class QuantiseOnLoad:
    """The last step of loading one weight, which packs it before the next one is read."""

    def __init__(self, dense: Any) -> None:
        self.dense = dense

    def convert(self, weights: dict[str, Any], model: Any, **options: Any) -> dict[str, torch.Tensor]:
        converted: dict[str, torch.Tensor] = {}
        for key, value in weights.items():
            owner, _, name = key.rpartition(".")
            if not is_quantised(experts := model.get_submodule(owner)):
                converted |= self.dense.convert({key: value}, model=model, **options)
                continue
            weight, expected = value[0] if isinstance(value, list) else value, getattr(experts, name).shape
            if weight.shape != expected:  # transformers doesn't compare the shapes of what is quantised
                raise ValueError(f"{key} has the shape {tuple(weight.shape)}, not {tuple(expected)}")
            packed, experts.quant_states[name] = quantise(weight)
            converted[key] = torch.nn.Parameter(packed, requires_grad=False)
        return converted


def has_four_bits(module: torch.nn.Module) -> bool:
    """Tells whether any weight in a module is packed, in whichever type."""
    is_packed = any(is_quantised(each) or hasattr(each, "quant_state") for each in module.modules())
    return is_packed or not all(each.is_floating_point() for each in module.parameters())


def keep_four_bits_trainable(model: Any) -> None:
    """On a CPU with AVX-512, the first evaluation would repack the weights into a form that can't train."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
