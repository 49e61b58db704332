"""Whether a run fits its nodes: in each device's memory, in the host's, and on the disk."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from stacks.workloads.placement import room
from stacks.workloads.workload import Workload
from trainer.sizing.layout import Device
from trainer.sizing.memory import USABLE_SHARE, Footprint, Layout, PeakMemory, SamplingSize
from trainer.sizing.speed import USUAL_THROUGHPUT, Throughput
from tunestack.plan.forecast.models import SizedModel

GIB = 2**30
CPU_TFLOPS = {"fp32": 0.04, "bf16": 0.16}  # for each vCPU
FP32_SLOWDOWN = 10  # of a GPU, whose tensor cores it doesn't use
NETWORK_GB = 2.5  # a second, between nodes over TCP
CHECKPOINT_BYTES = 12  # for each trained parameter: itself and two moments, in fp32


@dataclass(frozen=True)
class ResourceUse:
    """The bytes of memory or disk that a run needs, beside those that it has."""

    what: str
    needed: int
    available: int | None
    """None where the environment doesn't say."""

    @property
    def share(self) -> float:
        return self.needed / self.available if self.available else 0

    @property
    def in_words(self) -> str:
        return f"{self.needed / GIB:,.1f} GiB of {self.what} (it has {(self.available or 0) / GIB:,.1f})"

    def __str__(self) -> str:
        of = f" of {self.available / GIB:,.1f}" if self.available else ""
        return f"{self.needed / GIB:,.1f}{of} GiB"


@dataclass(frozen=True)
class Fit:
    """The forecast of whether a run fits its nodes: each device's memory, the host's, and the disk."""

    workload: Workload
    model: SizedModel
    longest: int | None
    """Tokens in the longest row, if that is known."""
    reward_models: tuple[SizedModel, ...] = ()
    mean: float | None = None
    """Likewise in an average row."""
    chosen: dict[str, float] = field(default_factory=dict)
    """The keys of `train` that the run will choose."""

    @cached_property
    def hardware(self) -> Device:
        node = self.workload.node
        if node.gpu:
            return Device(is_gpu=True, has_bf16=node.gpu.bf16, memory=int(node.gpu.usable_gib * GIB))
        memory = self._host_bytes // self.workload.processes
        return Device(is_gpu=False, has_bf16=bool(node.machine), memory=memory)  # as all in the catalog

    @cached_property
    def footprint(self) -> Footprint:
        experiment = self.workload.run.experiment.with_train(self.chosen)
        ranks = self.workload.compute.nodes * self.workload.processes
        precision = self.hardware.precision_for(experiment.train.precision, self.model.shape.family)
        rewards = sum(model.shape.parameters for model in self.reward_models)
        longest = self.longest and min(self.longest, experiment.train.max_length or self.longest)
        shape, nodes = self.model.shape, self.workload.compute.nodes
        return Footprint(
            experiment, shape, ranks, precision, self.hardware.is_gpu, rewards, longest, self.mean, nodes
        )

    @cached_property
    def throughput(self) -> Throughput:
        workload, gpu, precision = self.workload, self.workload.node.gpu, self.footprint.precision
        if not gpu:
            tflops = CPU_TFLOPS[precision] * workload.placement.cpus / workload.processes
            return replace(USUAL_THROUGHPUT[False], flops=tflops * 1e12)
        tflops = gpu.tflops * gpu.sustained / (FP32_SLOWDOWN if precision == "fp32" else 1)
        gigabytes = NETWORK_GB if workload.compute.nodes > 1 else gpu.link_gb
        on_spot = "spot" in workload.target.environment.pools[workload.pool].capacities
        return Throughput(tflops * 1e12, gigabytes * 1e9, on_spot, gpu.link_gb * 1e9)

    @cached_property
    def layout(self) -> Layout:
        """As the pod will choose it."""
        return self.footprint.choose_layout(
            self.hardware.memory, self.throughput if self.hardware.is_gpu else None
        )

    @cached_property
    def need(self) -> PeakMemory:
        return self.footprint.need(self.layout)

    @property
    def device(self) -> ResourceUse:
        gpu = self.workload.node.gpu
        what = f"memory on each {gpu.name}" if gpu else "memory for each process"
        return ResourceUse(what, self.need.device, self.hardware.memory)

    def answering(self, tokens: int) -> ResourceUse:
        """The device's memory while the model reads one row of so many tokens, without gradients."""
        training = self.need.parts.get("activations", 0) + self.need.parts.get("loss", 0)
        row = SamplingSize(self.footprint.shape, self.footprint.width).need(1, tokens, own=False)
        return replace(self.device, needed=self.need.device - training + row)

    @property
    def host(self) -> ResourceUse:
        needed = (self.need.host or self.need.device) * self.workload.processes + self.need.saving
        return ResourceUse("host memory on each node", needed, self._host_bytes)

    @property
    def disk(self) -> ResourceUse:
        """The downloaded model, and a checkpoint, of which each node fetches the whole to resume."""
        workload = self.workload
        gib = room(workload.target, workload.pool).disk_gib
        available = None if gib is None else int(gib * self._node_share * GIB)
        needed = sum(model.stored_bytes for model in (self.model, *self.reward_models)) + self._checkpoint
        return ResourceUse("disk on each node for the model and a checkpoint", needed, available)

    @property
    def storage(self) -> ResourceUse:
        """A checkpoint is pruned only once the next is complete, and that of the best step never."""
        experiment, nfs = self.workload.run.experiment, self.workload.target.environment.nfs
        needed = (experiment.checkpoint.keep + (2 if experiment.eval.best else 1)) * self._checkpoint
        available = nfs.size_gb * GIB if nfs and experiment.compute.storage == "nfs" else None
        return ResourceUse("storage for the run's checkpoints", needed, available)

    @property
    def uses(self) -> dict[str, ResourceUse]:
        return {"device": self.device, "host": self.host, "disk": self.disk, "storage": self.storage}

    @property
    def shortages(self) -> list[ResourceUse]:
        is_gpu = self.hardware.is_gpu  # Otherwise the host is the device.
        return [use for name, use in self.uses.items() if use.share > 1 and (is_gpu or name != "host")]

    @property
    def verdict(self) -> str:
        tight = max(self.device.share, self.host.share) > USABLE_SHARE
        return "doesn't fit" if self.shortages else "tight" if tight else "fits"

    @property
    def choices(self) -> str:
        return f"{self.footprint.precision}, {self.layout.in_words}"

    @property
    def _checkpoint(self) -> int:
        return self.footprint.trained * CHECKPOINT_BYTES

    @cached_property
    def _host_bytes(self) -> int:
        return int(room(self.workload.target, self.workload.pool).memory_gib * self._node_share * GIB)

    @property
    def _node_share(self) -> float:
        workload = self.workload
        if workload.node.gpus:
            return workload.gpus / workload.node.gpus
        return workload.placement.cpus / room(workload.target, workload.pool).cpus
