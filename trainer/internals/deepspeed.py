"""Uses DeepSpeed's private parts: what ZeRO attaches to parameters, and its optimizers' partitions."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A parameter, the start and size of a range of it, and the optimizer's buffer and offset that hold the range.
Fragment = tuple[Any, int, int, Any, int]


def disable_operators() -> None:
    """We use none of its C++ operators, and one of them would take a minute to compile on the CPU."""
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__ = defaultdict(bool)


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def whole_size(parameter: Any) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def local_size(parameter: Any) -> int:
    return int(getattr(parameter, "ds_tensor", parameter).numel())


@contextmanager
def without_step_hook(model: Any) -> Iterator[None]:
    """Silences the hook of ZeRO-3 that TRL leaves on a gathered model. Ranks wait for each other in it."""

    def is_step_hook(hook: Any) -> bool:
        wrapped = inspect.getclosurevars(hook).nonlocals.get("func") if inspect.isfunction(hook) else None
        return getattr(wrapped, "__name__", None) == "_start_of_forward_hook"

    hooks = model._forward_pre_hooks
    found = {key: hook for key, hook in hooks.items() if is_step_hook(hook)}
    hooks.update(dict.fromkeys(found, lambda *_: None))
    try:
        yield
    finally:
        hooks.update(found)


def stage_2_fragments(optimizer: Any, parameters: list[Any]) -> Iterator[Fragment]:
    partitions = zip(optimizer.bit16_groups, optimizer.single_partition_of_fp32_groups, strict=True)
    partition_of = {parameter: partition for group, partition in partitions for parameter in group}
    for parameter in parameters:
        if mapping := parameter._hp_mapping:
            within, offset = mapping.lp_fragment_address, int(mapping.hp_fragment_address.start)
            yield parameter, int(within.start), int(within.numel), partition_of[parameter], offset


def stage_3_fragments(optimizer: Any, parameters: list[Any], rank: int) -> Iterator[Fragment]:
    for parameter in parameters:
        group, offset, share = optimizer.grad_position[optimizer.get_param_id(parameter)]
        if (size := min(share, parameter.ds_numel - share * rank)) > 0:  # the last shares are padded
            yield parameter, share * rank, size, optimizer.fp32_partitioned_groups_flat[group], offset
