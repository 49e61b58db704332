"""Uses bitsandbytes' private parts."""

import warnings
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import torch

_OPERATOR = "bitsandbytes::dequantize_4bit"


@cache
def mend_unpacking_on_cpu() -> Any:
    """Has 4-bit weights of any width unpacked rightly. Returns the registration, which must stay alive.

    The kernel for AVX-512 takes each row to begin a block, though blocks run on from row to row. So it is
    given a block for each row, or, if the last block is short, one column, which the plain code unpacks.
    """
    import bitsandbytes  # noqa: F401 (registers the operator)

    kernel = torch.library.get_kernel(_OPERATOR, "CPU")

    def unpack(
        keys: Any, packed: Any, scales: Any, block: int, kind: str, shape: Sequence[int], dtype: torch.dtype
    ) -> Any:
        if shape[-1] % block == 0:
            return kernel.call_boxed(keys, packed, scales, block, kind, shape, dtype)
        size = prod(shape)
        rows = (size, 1) if size % block else (size // block, block)
        return kernel.call_boxed(keys, packed, scales, block, kind, rows, dtype).reshape(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl(_OPERATOR, unpack, "CPU", with_keyset=True, allow_override=True)
    return library
