"""Works out whether a model and its cache fit a replica, from the model's record alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from stacks.workloads.serving.server import Server
from trainer.errors import Problem
from trainer.spec.promoted import WIDTHS

GIB = 2**30
GPU_SHARE = 0.92  # of a GPU's memory, which vLLM takes
GPU_RUNTIME = 2 * GIB  # of that, for activations and CUDA graphs
GPU_HOST_GIB = 6  # for vLLM's processes
CPU_RUNTIME = 3 * GIB // 2  # for the two processes of `transformers serve`, and activations


@dataclass(frozen=True)
class ServerFit:
    """The memory that a replica needs on each of its GPUs, or on a CPU pool in all, beside what it has."""

    server: Server

    @property
    def available(self) -> float:
        gpu = self.server.node.gpu
        return gpu.usable_gib * GIB * GPU_SHARE if gpu else self.server.resources.memory_gib * GIB

    @property
    def weights(self) -> float:
        return self.server.model.size.parameters * WIDTHS[self.server.precision] / (self.server.gpus or 1)

    @property
    def token_bytes(self) -> float:
        """The cache is split by its heads, and GPUs beyond their number hold copies."""
        size = self.server.model.size
        return size.cached_values * WIDTHS[self.server.precision] / min(self.server.gpus or 1, size.key_heads)

    @property
    def cached_tokens(self) -> int:
        """How many tokens the memory that is left holds, over all requests."""
        return max(0, int((self.available - self.weights - self._runtime) / self.token_bytes))

    @property
    def needed(self) -> float:
        """With one request of the greatest length."""
        return self.weights + self._runtime + self.server.max_length * self.token_bytes

    @property
    def _runtime(self) -> int:
        return GPU_RUNTIME if self.server.node.gpu else CPU_RUNTIME

    def __str__(self) -> str:
        return f"{self.needed / GIB:,.1f} of {self.available / GIB:,.1f} GiB"

    def problems(self) -> Iterator[Problem]:
        """Each has a key of the server's entry."""
        server, size, resources = self.server, self.server.model.size, self.server.resources
        gpu, fewest = server.node.gpu, min(size.longest, size.positions)
        if server.model.adapter and not gpu:
            yield Problem(
                "is an adapter, which a CPU's server can't load; promote it again to merge it", "model"
            )
        if server.precision == "fp16" and not server.model.takes_fp16:
            yield Problem("this model overflows in fp16; choose a pool whose GPU has bf16", "pool")
        if gpu and size.heads % server.gpus:
            yield Problem(f"must divide the model's {size.heads} attention heads", "gpus")
        if server.max_length > size.positions:
            yield Problem(f"the model has only {size.positions:,} positions; lower it", "max_length")
        elif server.max_length < fewest:
            yield Problem(f"a held-out row that checks the model needs {fewest:,}; raise it", "max_length")
        elif self.needed > self.available:
            yield Problem(self._too_large(fewest), "model")
        if gpu and resources.memory_gib < GPU_HOST_GIB:
            has = f"a replica leaves it {resources.memory_gib:.1f}"
            yield Problem(
                f"vLLM needs {GPU_HOST_GIB} GiB of host memory, and {has}; choose larger nodes", "pool"
            )
        if resources.disk_gib and (disk := self._disk_gib) > resources.disk_gib:
            has = f"a replica has {resources.disk_gib:,.0f}"
            yield Problem(f"needs {disk:,.0f} GiB of disk, and {has}; raise the pool's disk_gb", "model")

    def _too_large(self, fewest: int) -> str:
        server, gpu = self.server, self.server.node.gpu
        fixes = [f"set `max_length: {self.cached_tokens}`"] if self.cached_tokens >= max(16, fewest) else []
        fixes += [f"raise `{'gpus' if gpu else 'cpus'}`"] if server.share < 1 else []
        where = f"on each {gpu.name}" if gpu else "of memory"
        return (
            f"doesn't fit: with a request of {server.max_length:,} tokens it needs "
            f"{self.needed / GIB:,.1f} GiB {where}, and a replica has {self.available / GIB:,.1f}; "
            f"{', or '.join([*fixes, 'choose a pool with more memory'])}"
        )

    @property
    def _disk_gib(self) -> float:
        """The node keeps a copy of what comes from the bucket or the hub, and none of what is on a claim."""
        model = self.server.model
        from_hub = (
            model.size.parameters * WIDTHS[model.precision] if model.adapter and model.adapter.hub_id else 0
        )
        cached = sum(each.bytes for each in model.loaded.values()) if self.server.target.on_gke else 0
        return (from_hub + cached) / GIB
