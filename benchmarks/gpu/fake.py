"""Runs a GPU's code path on fake tensors, which have memory that nothing touches, and counts what it does.

torch's own FakeTensorMode has no values for the small tensors that TRL and DeepSpeed branch on. Here small
operations are real, and the others are only given results of the right shapes.
"""

import os
import weakref
from dataclasses import replace
from functools import partial
from operator import call
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.gpu.fake_weights import load_no_values

H100_BYTES = 79 * 2**30
SMALL = 2**16  # elements
aten = torch.ops.aten
ONLY_ON_GPUS = aten._flash_attention_forward, aten._flash_attention_backward
WAITS = aten._local_scalar_dense, aten.nonzero, aten.masked_select


class Fake(TorchDispatchMode):
    """Counts operations other than views, waits for the device, and the bytes that tensors hold."""

    def __init__(self):
        super().__init__()
        self.operations = self.waits = self.held = self.peak = 0
        self.sizes = weakref.WeakKeyDictionary()

    def launch(self, *_, **__):
        """Stands for a Triton kernel."""
        self.operations += 1

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation.is_view or operation.namespace == "profiler" or operation is aten._unsafe_view.default:
            return operation(*arguments, **keywords)
        self.operations += 1
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        by_mask = "index" in operation.__name__ and any(tensor.dtype == torch.bool for tensor in tensors)
        self.waits += by_mask or operation.overloadpacket in WAITS
        if operation.namespace == "c10d":
            return _collective(operation, arguments, tensors)
        real = (
            by_mask
            or operation.overloadpacket in (*WAITS, aten.set_)
            or any(each.is_meta for each in tensors)
        )
        result = (
            operation(*arguments, **keywords) if real else _result(operation, arguments, keywords, tensors)
        )
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def resize(self, storage, size, own=torch.UntypedStorage.resize_):
        """FSDP frees and refills a gathered weight in this way, which is no operation."""
        own(storage, size)
        self._count(storage)
        return storage

    def _count(self, storage):
        if storage not in self.sizes:
            self.sizes[storage] = size = [0]
            weakref.finalize(storage, lambda: self._add(-size[0]))
        counted = self.sizes[storage]
        self._add(storage.nbytes() - counted[0])
        counted[0] = storage.nbytes()

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def _result(operation, arguments, keywords, tensors):
    twins = {id(tensor): _like(tensor, torch.empty_strided, "meta") for tensor in tensors}
    given, named = tree_map_only(torch.Tensor, lambda tensor: twins[id(tensor)], (arguments, keywords))
    if named.get("device", None) == torch.device("meta"):
        return operation(*arguments, **keywords)
    try:
        shaped = operation(*given, **named | ({"device": "meta"} if "device" in named else {}))
    except (NotImplementedError, RuntimeError):  # its result's shape depends on values
        return operation(*arguments, **keywords)
    sizes = [leaf.numel() for leaf in (*tensors, *tree_leaves(shaped)) if isinstance(leaf, torch.Tensor)]
    has_values = operation.overloadpacket not in ONLY_ON_GPUS and operation.namespace != "bitsandbytes"
    if max(sizes, default=0) <= SMALL and has_values:
        found = operation(*arguments, **keywords)
        return found.zero_() if "empty" in operation.__name__ else found
    changed = {id(twins[id(tensor)]): tensor for tensor in tensors}

    def made(twin):
        if id(twin) in changed:
            return changed[id(twin)]
        tensor = _like(twin, torch.empty_strided, "cpu")
        return tensor.fill_(1) if tensor.numel() <= SMALL else tensor

    return tree_map_only(torch.Tensor, made, shaped)


def _like(tensor, make, device):
    return make(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _collective(operation, arguments, tensors):
    """Sends large tensors in miniature."""
    least = min((tensor.numel() for tensor in tensors), default=0)
    if least * dist.get_world_size() > SMALL:
        arguments = tree_map_only(torch.Tensor, lambda x: x.new_zeros(x.numel() // least), arguments)
    return operation(*arguments)


class _FusedNorm(torch.autograd.Function):
    """Keeps what PyTorch's RMS norm does on a GPU, where it is one operation."""

    @staticmethod
    def forward(ctx, x, _shape, weight, _epsilon):
        ctx.save_for_backward(x, weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, d_output):
        return torch.empty_like(d_output), None, torch.empty_like(ctx.saved_tensors[1]), None


def pretend(fake, ranks=1, memory=H100_BYTES):
    """Has this process take a GPU's path, as the first of so many ranks, and load no weights."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from trainer import variables

    replaced = {
        "triton.runtime.jit.JITFunction.run": fake.launch,
        "trl.kernels.chunked_logprob._use_triton": lambda _: True,
        "trl.trainer.utils._use_triton": lambda _: True,
        "trl.kernels.chunked_logprob._addmm_fp32": fake.launch,  # which is one operation on a GPU
        # What is offloaded takes no memory until it comes back.
        "trainer.distributed.offload.Offloaded.of": lambda x: partial(torch.empty, x.shape, dtype=x.dtype),
        "trainer.distributed.offload.Offloaded.restored": call,
        "torch.Tensor.is_cpu": False,
        "torch.nn.functional.rms_norm": _FusedNorm.apply,
        "torch.UntypedStorage.resize_": lambda storage, size: fake.resize(storage, size),
        "trainer.train.run.choose_plan": partial(_gpu_plan, memory),
        "trainer.train.progress.ProgressLogger._require_finite": lambda *_: None,
    }
    os.environ[variables.GPUS] = "0"
    if ranks > 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="9")
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        replaced["trainer.distributed.ranks.gather"] = lambda value: [value] * ranks
        replaced["torch.nn.parallel.DistributedDataParallel.__init__"] = _without_sums
        for name in "ranks.join", "watchdog.start":
            replaced[f"trainer.distributed.{name}"] = lambda: None
    for name, value in replaced.items():
        patch(name, value).start()
    load_no_values()


def _without_sums(ddp, *arguments, own=DistributedDataParallel.__init__, **keywords):
    own(ddp, *arguments, **keywords)
    ddp.register_comm_hook(None, noop_hook)


def _gpu_plan(memory, *arguments, **keywords):
    from trainer.model.kernels import FUSED, CheckedKernels
    from trainer.model.plan import choose_plan

    plan = choose_plan(*arguments, **keywords)
    footprint = replace(plan.footprint, on_gpu=True)
    layout = footprint.choose_layout(memory)
    kernels = CheckedKernels("flash", [*FUSED, "lora"])
    changes = {"native": False, "packed_attention": plan.packed_attention and "flash", "kernels": kernels}
    return replace(
        plan,
        footprint=footprint,
        layout=layout,
        micro_batch_tokens=footprint.token_budget(layout),
        **changes,
    )
