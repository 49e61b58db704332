"""Replays a decoding step as a CUDA graph: one launch, where the model takes dozens for each layer."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from trainer.distributed import ranks

Step = Callable[[], torch.Tensor]
TOLERANCE = 0.02  # of the error's norm


@cache
def _capturing_stream() -> Any:
    """There is one for all evaluations, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream()


class CudaGraphRunner:
    """The recorder and player of CUDA graphs of decoding steps."""

    def __init__(self) -> None:
        self.stream = _capturing_stream()
        # All graphs take turns in one pool of memory, which lasts only as long as some graph does.
        self.anchor, _ = self._captured(lambda: torch.zeros(1, device="cuda"), pool=None)
        self.proven = self.given_up = False

    def __call__(self, step: Step) -> Iterator[torch.Tensor]:
        """Yields the step's result again and again. It must read and write the same tensors each time."""
        first, waits = self._warm_up(step)
        yield first
        replay = None if self.given_up else self._replay_of(step, waits)
        while True:
            yield (replay or step)()

    def _warm_up(self, step: Step) -> tuple[torch.Tensor, bool]:
        """Returns the step's result, and whether it waited for the device."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                first = self._aside(step)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return first, any("called a synchronizing" in str(warning.message) for warning in caught)

    def _replay_of(self, step: Step, waits: bool) -> Step | None:
        """Returns None, now and from now on, if a graph can't be made or the first one is wrong."""
        fault = "this model waits for the device" if waits else None
        try:
            replay = None if fault else self._recorded(step)
            if replay and not self.proven:
                with torch.random.fork_rng([ranks.device()] * ranks.on_gpu()):  # for the same dropout
                    expected = step().float()
                with torch.random.fork_rng([ranks.device()] * ranks.on_gpu()):
                    error = ((replay() - expected).norm() / expected.norm()).item()
                self.proven = error <= TOLERANCE
                fault = None if self.proven else f"a graph's result is off by {error:.2%}"
        except RuntimeError as failure:
            fault = str(failure).partition("\n")[0]
        if not fault:
            return replay
        self.given_up = True
        ranks.say(f"sampling without CUDA graphs, which is slower: {fault}")
        return None

    def _recorded(self, step: Step) -> Step:
        captured = None
        with suppress(torch.OutOfMemoryError):
            captured = self._captured(step, self.anchor.pool())
        if not captured:  # torch frees none of its cached memory during a capture
            torch.cuda.empty_cache()
        graph, result = captured or self._captured(step, self.anchor.pool())

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    def _captured(self, step: Step, pool: Any) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        """Does without `torch.cuda.graph`, which gives all of training's cached memory back to the driver."""
        graph = torch.cuda.CUDAGraph()

        def capture() -> torch.Tensor:
            graph.capture_begin(pool, "thread_local")  # NCCL's thread goes on working
            try:
                return step()
            finally:
                graph.capture_end()

        return graph, self._aside(capture)

    def _aside(self, step: Step) -> torch.Tensor:
        """A graph is captured on a stream of its own, on which the step must have run before."""
        main = torch.cuda.current_stream()
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            result = step()
        main.wait_stream(self.stream)
        return result
