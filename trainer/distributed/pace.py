"""Measures how fast the ranks multiply matrices, and how fast they exchange gradients."""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist

from trainer import variables
from trainer.distributed import ranks
from trainer.sizing.speed import Throughput

SQUARE = {"cuda": 4096, "cpu": 512}
SENT_BYTES = {"cuda": 2**27, "cpu": 2**20}
ROUNDS = 4  # of which the first sets things up


def measure_pace(dtype: torch.dtype) -> Throughput:
    """Goes by the slowest rank. It takes a few hundredths of a second on one GPU."""
    device, size = ranks.device(), SQUARE[ranks.device().type]
    square = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    repeats = 8 if ranks.on_gpu() else 1
    flops = repeats * 2 * size**3 / _seconds(lambda: [square @ square for _ in range(repeats)])
    bandwidth, within_node = _bandwidth(None, ranks.world_size()), None
    if 1 < ranks.nodes() < ranks.world_size():
        node, _ = dist.new_subgroups(ranks.on_this_node())
        within_node = _bandwidth(node, ranks.on_this_node())
        dist.destroy_process_group(node)  # NCCL keeps buffers on the GPU for each group
    return Throughput(min(ranks.gather(flops)), bandwidth, variables.NOTICE in os.environ, within_node)


def _bandwidth(group: dist.ProcessGroup | None, count: int) -> float:
    if count == 1:
        return math.inf
    values = torch.zeros(SENT_BYTES[ranks.device().type] // 4, device=ranks.device())
    seconds = _seconds(partial(dist.all_reduce, values, group=group))
    return min(ranks.gather(2 * values.nbytes * (count - 1) / count / seconds))


def _seconds(work: Callable[[], object]) -> float:
    """Returns the least time that the work took."""
    ends = []
    for _ in range(ROUNDS):
        work()
        if ranks.on_gpu():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return min(later - earlier for earlier, later in pairwise(ends))
