"""Halves the micro-batch when a GPU runs out of memory, and at one row checkpoints every layer.

The other ranks are then in the middle of a collective, and DeepSpeed's state is half-way through a step. So
all ranks exit, and their launchers start them again at once, from the last checkpoint. Answering
prompts has a batch of its own, which is halved without touching training's.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer import variables
from trainer.distributed import ranks
from trainer.errors import EXIT_BAD_INPUT, EXIT_HALVE, EXIT_HALVE_ANSWERS, EXIT_RECOMPUTE, BadInput

FIX = (
    "lower train.max_length, set compute.gradient_checkpointing: true, shard further with compute.sharding, "
    "use method: qlora, shorten the longest held-out rows (which are never cut), or choose larger GPUs"
)
# What cuBLAS, cuDNN, NCCL, Triton and bitsandbytes say, which allocate beside torch.
OTHERS_WORDS = re.compile(
    r"out of memory|STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|Failed to CUDA calloc"
)


class TooManyRows(RuntimeError):
    """An out-of-memory error that a smaller micro-batch may cure."""


class TooManyActivations(RuntimeError):
    """An out-of-memory error with one row, which gradient checkpointing may cure."""


class TooManyPrompts(RuntimeError):
    """An out-of-memory error that answering fewer prompts at a time may cure."""


def lowered(count: int) -> int:
    """Halves a micro-batch's rows or tokens once for each time that memory has run out."""
    return max(1, count >> int(os.environ.get(variables.HALVINGS, 0)))


def lowered_answers(count: int) -> int:
    """Halves the prompts that are answered at a time, once for each start that they have ended."""
    return max(1, count >> int(os.environ.get(variables.ANSWER_HALVINGS, 0)))


def must_recompute() -> bool:
    """Returns whether one row has run out of memory before, so that every layer must be checkpointed."""
    return variables.RECOMPUTE in os.environ


@contextmanager
def holding(rows: int, could_recompute: bool = False) -> Iterator[None]:
    """Wraps work whose memory grows with its rows, so that running out asks for fewer."""
    try:
        yield
    except RuntimeError as error:
        if _ran_out(error) and rows > 1:
            raise TooManyRows(f"rank {ranks.rank()} ran out of memory with {rows} rows at a time") from error
        if _ran_out(error) and could_recompute:
            raise TooManyActivations(f"rank {ranks.rank()} ran out of memory with one row") from error
        raise


@contextmanager
def answering(prompts: int) -> Iterator[None]:
    """Wraps the answering of so many prompts, so that running out asks for fewer."""
    try:
        yield
    except RuntimeError as error:
        if _ran_out(error) and prompts > 1:
            raise TooManyPrompts(
                f"rank {ranks.rank()} ran out of memory answering {prompts} prompts"
            ) from error
        raise


def ending(error: RuntimeError) -> tuple[int, str] | None:
    """Returns the exit code and what to say, if memory ran out."""
    going_on = f"warning: {error}; going on from the last checkpoint with"
    if isinstance(error, TooManyRows):
        return EXIT_HALVE, f"{going_on} half the micro-batch"
    if isinstance(error, TooManyPrompts):
        return EXIT_HALVE_ANSWERS, f"{going_on} half as many at a time"
    if isinstance(error, TooManyActivations):
        return EXIT_RECOMPUTE, f"{going_on} gradient checkpointing in every layer"
    if _ran_out(error):
        message = f"rank {ranks.rank()} ran out of memory, and no smaller micro-batch would help; {FIX}"
        return EXIT_BAD_INPUT, f"{error}\n{BadInput(message)}"
    return None


def is_final(error: RuntimeError) -> bool:
    """Returns whether memory ran out with nothing left to try."""
    return (ending(error) or (0,))[0] == EXIT_BAD_INPUT


def _ran_out(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(OTHERS_WORDS.search(str(error)))
