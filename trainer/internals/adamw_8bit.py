"""Overrides parts of bitsandbytes' 8-bit AdamW. Importing it imports bitsandbytes."""

from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit


class MixedAdamW(AdamW8bit):  # type: ignore[misc]
    """AdamW with 8-bit moments for all tensors but chosen ones, which never waits for the GPU."""

    def __init__(self, groups: list[dict[str, Any]], apart: set[torch.Tensor], **options: Any) -> None:
        """The parameters in `apart` share no group with others."""
        divided = []
        for group in groups:
            for wanted in False, True:
                if parameters := [each for each in group["params"] if (each in apart) == wanted]:
                    divided.append(group | {"params": parameters})
        super().__init__(divided, **options)
        self.in_32_bits: set[torch.Tensor] = set()

    def has_8bit_moments(self, tensor: torch.Tensor) -> bool:
        return tensor not in self.in_32_bits and tensor.numel() >= self.args.min_8bit_size

    def get_config(self, group_number: int, number: int, group: dict[str, Any]) -> Any:
        bits = 8 if self.has_8bit_moments(group["params"][number]) else 32
        return super().get_config(group_number, number, group) | {"optim_bits": bits}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        """bitsandbytes' own step waits after each tensor, which only its paged optimizers need."""
        for group_number, group in enumerate(self.param_groups):
            for number, tensor in enumerate(group["params"]):
                if tensor.grad is None:
                    continue
                if not self.state[tensor]:
                    self.init_state(group, tensor, group_number, number)
                self.update_step(group, tensor, group_number, number)
