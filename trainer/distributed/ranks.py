"""Connects a run's processes, and provides the collectives by which they agree."""

import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer import variables
from trainer.distributed import interruption
from trainer.errors import BadInput

T = TypeVar("T")

TIMEOUT = timedelta(hours=1)  # ranks wait for each other's downloads; the watchdog is less patient


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def nodes() -> int:
    return world_size() // on_this_node()


def device() -> torch.device:
    if torch.cuda.is_available() and os.environ.get(variables.GPUS) != "0":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def on_gpu() -> bool:
    return device().type == "cuda"


def say(message: str) -> None:
    """Prints a line of progress, once for the whole run."""
    if rank() == 0:
        print(f"{message}\n", end="", file=sys.stderr, flush=True)  # in one write: threads speak too


def join() -> None:
    """Checks the devices, and waits for the other ranks."""
    given, seen = int(os.environ.get(variables.GPUS, 0)), torch.cuda.device_count()
    if seen < (given if world_size() > 1 else min(given, 1)):  # a lone rank is shown only one
        raise SystemExit(
            f"error: the pod was given {given} GPU(s), but torch {torch.__version__} sees {seen}; "
            "check that the image's torch is built for CUDA, and that the node's driver is new enough for it"
        )
    if on_gpu():
        if on_this_node() > seen:
            raise BadInput(
                f"compute.processes_per_node: {on_this_node()} is more than the {seen} GPU(s) here"
            )
        torch.cuda.set_device(device())
        # cuDNN's attention builds a plan for each new shape, and is reported to corrupt results.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if world_size() > 1:
        dist.init_process_group(
            _backend(), timeout=TIMEOUT, store=_rendezvous(), rank=rank(), world_size=world_size()
        )
        _on_hosts()
    else:
        os.environ.pop("LOCAL_RANK", None)  # or accelerate would wrap a lone process in DDP


@cache
def store() -> Any:
    """Returns the key-value store that all ranks share, for threads that can't join collectives."""
    return _rendezvous().clone() if world_size() > 1 else dist.HashStore()  # type: ignore[attr-defined]


@cache
def _rendezvous() -> Any:
    """torchrun's store outlives ranks that are started again, so each time has its own keys."""
    shared, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))  # type: ignore[attr-defined]
    counters = variables.HALVINGS, variables.RECOMPUTE, variables.ANSWER_HALVINGS
    restarts = sum(int(os.environ.get(name, 0)) for name in counters)
    return dist.PrefixStore(f"tunestack/{restarts}", shared)  # type: ignore[attr-defined]


@cache
def _on_hosts() -> Any:
    """Returns a group in which ranks agree over Gloo, since NCCL would have them wait for their GPUs."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT) if on_gpu() else None


def require_group() -> None:
    """Creates a process group for a lone rank, since DeepSpeed wants one."""
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        own = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(_backend(), store=own, rank=0, world_size=1)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def lost_a_peer(error: RuntimeError) -> bool:
    """Returns whether this rank failed because another has gone. Gloo and NCCL say so only in words."""
    words = "(closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError|communicator was abort"
    return world_size() > 1 and (
        isinstance(error, dist.DistNetworkError) or bool(re.search(words, str(error)))
    )


def total(value: float) -> float:
    """Returns the sum of every rank's value."""
    if world_size() == 1:
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, group=_on_hosts())
    return tensor.item()


def stop_if_asked() -> None:
    """Gives up the step if any rank was signalled. Weights change only after its last micro-batch."""
    if total(interruption.requested.is_set()):
        raise interruption.Interrupted


def gather(value: T) -> list[T]:
    """Returns every rank's value."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, group=_on_hosts())
    return values


def on_each(work: Callable[[], T]) -> list[T]:
    """Returns every rank's result. If the work fails on one rank, it fails on all with that error."""
    outcome: Any
    try:
        outcome = work()
    except Exception as error:
        outcome = error
    outcomes = gather(outcome)
    for failure in (outcome, *outcomes):
        if isinstance(failure, Exception):
            raise failure
    return outcomes


def on_first(work: Callable[[], T]) -> T:
    """Does the work on rank 0, and gives its result or its error to all."""
    result: Any = on_each(work if rank() == 0 else lambda: None)[0]
    return result  # type: ignore[no-any-return]


def _backend() -> str:
    return "nccl" if on_gpu() else "gloo"
