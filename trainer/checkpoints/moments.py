"""Reads and writes AdamW's moments in fp32, whether the optimizer keeps them in 32 bits or in 8."""

from typing import Any

import torch

BLOCK_SIZE = 256  # bitsandbytes' optimizers scale so many values together
NAMES = {1: "exp_avg", 2: "exp_avg_sq"}


def read_moment(optimizer: Any, buffer: torch.Tensor, order: int) -> torch.Tensor:
    state = optimizer.state.get(buffer)
    if not state:  # it has had no gradient
        return torch.zeros_like(buffer)
    moment: torch.Tensor = state[NAMES[order] if _is_torchs(optimizer) else f"state{order}"]
    if moment.dtype == torch.uint8:
        from bitsandbytes.functional import dequantize_blockwise

        scales, code = state[f"absmax{order}"], state[f"qmap{order}"]
        moment = dequantize_blockwise(moment, absmax=scales, code=code, blocksize=BLOCK_SIZE)
    return moment


def write_moment(
    optimizer: Any, buffer: torch.Tensor, order: int, moment: torch.Tensor, updates: int
) -> None:
    state = optimizer.state[buffer]
    if _is_torchs(optimizer):
        state.update({"step": torch.tensor(float(updates), device=buffer.device), NAMES[order]: moment})
        return
    state.update({"step": updates, f"state{order}": moment.float()})
    if optimizer.has_8bit_moments(buffer):
        from bitsandbytes.functional import create_dynamic_map, quantize_blockwise

        code = create_dynamic_map(signed=order == 1).to(buffer.device)
        quantised, scales = quantize_blockwise(moment.float(), code=code, blocksize=BLOCK_SIZE)
        state.update({f"state{order}": quantised, f"absmax{order}": scales.absmax, f"qmap{order}": code})


def _is_torchs(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.AdamW)
