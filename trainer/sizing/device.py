"""Describes the device that each rank trains on. The pod measures it, and the forecast reads the catalog."""

from dataclasses import dataclass

from trainer.spec.families import Family


@dataclass(frozen=True)
class Device:
    """The GPU, or share of a CPU, that a rank trains on. The pod measures it; the forecast looks it up."""

    is_gpu: bool
    has_bf16: bool
    """In hardware, and not emulated."""
    memory: int
    """The bytes that one rank may use."""

    def precision_for(self, asked: str, family: Family) -> str:
        """Resolves `train.precision`. A CPU trains in fp32 where a GPU would in fp16."""
        without_bf16 = "fp32" if family.overflows_in_fp16 else "fp16"
        precision = ("bf16" if self.has_bf16 else without_bf16) if asked == "auto" else asked
        return "fp32" if precision == "fp16" and not self.is_gpu else precision
