"""Shards a run with PyTorch's FSDP2, which gathers the weights of one layer at a time.

Trained weights are sharded in fp32, and gathered in the run's precision. The optimizer gets this rank's
shards as plain tensors, so any AdamW can update them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.weak import WeakIdKeyDictionary

from trainer.distributed import ranks
from trainer.distributed.shard_updates import LossScaler, hand_over_gradients
from trainer.distributed.sharding import ShardingStrategy, decoder_layers
from trainer.internals.deepspeed import Fragment
from trainer.internals.fsdp import initialise, shard_of, without_hooks
from trainer.sizing.memory import Layout

_KEPT_ROWS = WeakIdKeyDictionary()  # this rank's rows of each weight that is loaded and not yet sharded


class Fsdp(ShardingStrategy):
    """PyTorch's fully sharded data parallelism, over all ranks or over those of each node."""

    def configure(self, make_config: Callable[[], Any], layout: Layout) -> Any:
        ranks.require_group()
        config = make_config()
        # transformers' way to keep its loop from moving a whole model to the device
        config.__class__ = type(type(config).__name__, (type(config),), {"place_model_on_device": False})
        return config

    def keep_shard(self, parameter: torch.nn.Parameter, layout: Layout) -> None:
        """Leaves one value in the weight's shape, which is all that PEFT and TRL read before `shard`."""
        rows = parameter.data[_own_rows(len(parameter), layout.replicas)]
        _KEPT_ROWS[parameter] = rows.to("cpu" if layout.offload else ranks.device(), copy=True)
        filler = math.nan if parameter.is_floating_point() else 0  # so that no use of it goes unnoticed
        parameter.data = rows.new_full((), filler, device=ranks.device()).expand(parameter.shape)

    def shard(self, task: Any) -> None:
        layout, accelerator = task.plan.layout, task.accelerator
        shape = layout.replicas, ranks.world_size() // layout.replicas
        mesh = init_device_mesh(ranks.device().type, shape, mesh_dim_names=("replicas", "shards"))
        options: dict[str, Any] = {
            "mesh": mesh if layout.replicas > 1 else mesh["shards"],
            "mp_policy": MixedPrecisionPolicy(task.plan.dtype, torch.float32, cast_forward_inputs=False),
            "reshard_after_forward": True,  # the root too, or an evaluation would leave stale copies
        }
        if layout.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=ranks.on_gpu())
        # This adds autocast, and keeps the loop from wrapping the model in DDP.
        accelerator.prepare_model(task.model, device_placement=False, evaluation_mode=True)
        for model in task.models:
            for unit in *_units(model), model:
                _prepare(unit, layout.replicas)
                fully_shard(unit, **options)
            if task.recipe.trust_remote_code:  # whose idle experts get a gradient on some ranks only
                model.set_reduce_scatter_unused_params(True)
            initialise(model)
        task.model.no_sync = partial(_summing_within_nodes, task.model)
        accelerator.scaler = accelerator.scaler and LossScaler()
        accelerator.clip_grad_norm_ = partial(hand_over_gradients, accelerator.scaler, layout.replicas)

    def regroup(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            group["params"] = [shard for shard in map(shard_of, group["params"]) if shard.numel()]
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())

    def adamw(self, optimizer: Any) -> Any:
        return optimizer

    def fragments(self, optimizer: Any, parameters: list[Any]) -> Iterable[Fragment]:
        for parameter in parameters:
            if (shard := shard_of(parameter)).numel():
                first_row = _own_rows(len(parameter), _replicas(parameter)).start
                yield parameter, first_row * shard[0].numel(), shard.numel(), shard, 0

    def load_weights(self, model: torch.nn.Module, fill: Callable[[torch.Tensor, str], None]) -> None:
        """The optimizer updates the very shards that the model gathers."""

    def is_replica(self, model: torch.nn.Module) -> bool:
        return ranks.rank() >= ranks.world_size() // _replicas(next(model.parameters()))

    @contextmanager
    def generating(self, model: Any, whole: bool) -> Iterator[None]:
        """Always gathers the root, which PEFT's `generate` doesn't call, and the embeddings.

        `generate` puts its inputs where the embeddings are, and offloaded shards are on the host.
        """
        with ExitStack() as stack:
            for unit in model.modules() if whole else (model, model.get_input_embeddings()):
                if isinstance(unit, FSDPModule):
                    unit.unshard()
                    stack.callback(unit.reshard)
                    stack.enter_context(without_hooks(unit))
            yield


@contextmanager
def made_whole(module: torch.nn.Module, layout: Layout) -> Iterator[None]:
    """Within, the weights of which `keep_shard` has kept only a part are whole. All ranks must enter it."""
    weights = [weight for weight in module.parameters() if weight in _KEPT_ROWS]
    for other in module.parameters() if weights else ():  # such as biases, which load into host memory
        other.data = other.data.to(ranks.device())
    for weight in weights:
        _widen(weight, layout.replicas)
        if ranks.rank() >= ranks.world_size() // layout.replicas:
            weight.data.zero_()
        dist.all_reduce(weight.data)
    yield
    for weight in weights:
        Fsdp().keep_shard(weight, layout)


def _widen(weight: torch.Tensor, replicas: int) -> None:
    """Gives a weight its full size again, with this rank's rows among zeros."""
    weight.data = torch.zeros(weight.shape, dtype=weight.dtype, device=ranks.device())
    weight.data[_own_rows(len(weight), replicas)] = _KEPT_ROWS.pop(weight)


def _replicas(parameter: Any) -> int:
    mesh = parameter.device_mesh
    return int(mesh.size() // mesh.size(-1))


def _own_rows(rows: int, replicas: int) -> slice:
    """Returns the rows that FSDP gives this rank. The last ranks may get fewer, or none."""
    shards = ranks.world_size() // replicas
    each, shard = math.ceil(rows / shards), ranks.rank() % shards
    return slice(shard * each, (shard + 1) * each)


def _units(model: Any) -> list[torch.nn.Module]:
    """Returns the modules that are gathered on their own. The root has the rest, and all tied weights."""
    units, table = decoder_layers(model), model.get_input_embeddings()
    if type(table) is torch.nn.Embedding and model.config.get_text_config() is model.config:
        units = [table, *units]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [unit for unit in units if all(uses[parameter] == 1 for parameter in unit.parameters())]


def _prepare(unit: torch.nn.Module, replicas: int) -> None:
    """Gives a unit the weights that `fully_shard` expects, of which it reads only this rank's rows."""
    for module in unit.modules():
        if scales := getattr(getattr(module, "weight", None), "quant_state", None):
            module.quant_state = scales  # since FSDP replaces the weight by a plain one
    for parameter in unit.parameters():
        if parameter in _KEPT_ROWS:
            _widen(parameter, replicas)
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
        parameter.data = parameter.data.contiguous()


@contextmanager
def _summing_within_nodes(model: Any) -> Iterator[None]:
    """Gradients are scattered after every micro-batch, to save memory, but cross nodes after the last."""
    model.set_requires_all_reduce(False)
    try:
        yield
    finally:
        model.set_requires_all_reduce(True)
