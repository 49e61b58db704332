"""Chooses a GPU's kernels from those that pass their check on every rank."""

from dataclasses import dataclass, field

import torch
from transformers import PreTrainedConfig

from trainer.distributed import ranks
from trainer.fast.check import KernelCheck, LayerSizes
from trainer.internals.trl import stop_using_triton

FUSED = "norm", "gate", "rotation"


@dataclass(frozen=True)
class CheckedKernels:
    """The GPU kernels that passed their check against plain PyTorch, and those that failed it."""

    attention: str | None = None
    proven: list[str] = field(default_factory=list)
    replaced: dict[str, str] = field(default_factory=dict)
    """What was wrong with each."""


def prove_kernels(
    config: PreTrainedConfig, dtype: torch.dtype, attentions: list[str], method: str = "lora"
) -> CheckedKernels:
    """Takes the first of `attentions` that passes, or else eager. The plain path has none to choose from."""
    check = KernelCheck(LayerSizes.of(config.get_text_config()), dtype, ranks.device(), method == "qlora")
    proven, replaced = [], {}

    def passes(kernel: str) -> bool:
        if fault := next(filter(None, ranks.gather(check.fault_of(kernel))), None):
            replaced[kernel] = fault
            instead = "a slower one" if kernel in attentions else "PyTorch's"
            ranks.say(f"warning: the {kernel} kernel failed its check, so {instead} is used: {fault}")
        else:
            proven.append(kernel)
        return not fault

    attention = next((each for each in attentions if each == "eager" or passes(each)), "eager")
    for kernel in FUSED if attentions else ():
        passes(kernel)
    if attentions and method != "full":
        passes("lora")
    if not passes("head"):
        stop_using_triton()
    if proven:
        ranks.say(f"these kernels agree with plain PyTorch: {', '.join(proven)}")
    return CheckedKernels(attention if attentions else None, proven, replaced)
