"""Chooses the precision, attention and layout that are left to `auto`, for the devices at hand."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig
from transformers import PreTrainedConfig

from trainer.distributed import out_of_memory, ranks
from trainer.distributed.pace import measure_pace
from trainer.errors import BadInput, Problem
from trainer.fast.native import why_missing
from trainer.internals.torch import cpu_has_bf16
from trainer.model.classes import loader_for
from trainer.model.kernels import CheckedKernels, prove_kernels
from trainer.model.origin import find_reward_model
from trainer.sizing import memory
from trainer.sizing.from_weights import shape_from_weights
from trainer.sizing.images import VisionTower
from trainer.sizing.layout import Device, why_plain
from trainer.sizing.memory import SamplingSize
from trainer.sizing.model_shape import ModelShape, UnknownShape, roughly, shape_of
from trainer.sizing.parameters import under_earlier_rules, with_adapter
from trainer.spec import Recipe
from trainer.spec.families import Family
from trainer.spec.training import USUAL_LENGTH

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BEYOND_DOUBT = 1.25  # times a device's memory, which is twice the estimate's largest measured error


@dataclass(frozen=True)
class ExecutionPlan:
    """The precision, kernels and layout with which a run trains on the devices at hand."""

    precision: str
    attention: str | None  # in transformers' terms; None leaves the choice to it
    packed_attention: str | None  # native, eager, sdpa, flash or efficient; None on the plain path
    native: bool  # whether the fast path has its own kernels for this CPU
    layout: memory.Layout
    micro_batch_tokens: int | None  # if set, a micro-batch takes as many rows as fit into so many tokens
    gather_to_generate: bool  # whether a device has room for the whole model, to generate without gathering
    sampling: SamplingSize | None = None
    kernels: CheckedKernels = field(default_factory=CheckedKernels)  # a GPU's
    footprint: memory.Footprint | None = None
    matrix_rate: float = 0  # of one rank, in operations a second

    @property
    def longest(self) -> int:
        """Tokens in the longest sequence that is trained, before any sampling."""
        return (self.footprint and self.footprint.longest) or USUAL_LENGTH

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def choose_plan(
    recipe: Recipe,
    config: PreTrainedConfig,
    earlier_precision: str | None,
    longest: int | None = None,
    mean: float | None = None,
    images: bool = False,
    adapter: LoraConfig | None = None,
    earlier_rules: bool = False,
) -> ExecutionPlan:
    """Chooses the same setup on every rank, going by the weakest device and by the rows' lengths."""
    device = weakest_device()
    precision = choose_precision(
        device, recipe.train.precision, earlier_precision, Family.of(config.model_type)
    )
    shape, available = shape_in_pod(config, recipe.trust_remote_code, adapter), device.memory
    shape = replace(shape, tower=VisionTower.of(config.to_dict()) if images else None)
    if earlier_rules:
        shape = under_earlier_rules(recipe, shape)
    judges = (find_reward_model(each, recipe.trust_remote_code) for each in recipe.reward_models)
    rewarding = sum(shape_in_pod(judge.config, recipe.trust_remote_code).parameters for judge in judges)
    footprint = memory.Footprint(
        recipe, shape, ranks.world_size(), precision, device.is_gpu, rewarding, longest, mean, ranks.nodes()
    )
    pace = measure_pace(DTYPES[precision])
    layout = footprint.choose_layout(available, pace if device.is_gpu else None)  # a CPU's is too unsteady
    if out_of_memory.must_recompute():
        layout = replace(layout, gradient_checkpointing=True, checkpointed_layers=None)
    needed = footprint.need(layout).device
    if needed > available * BEYOND_DOUBT and footprint.need(layout, USUAL_LENGTH).device <= available:
        message = (
            f"the longest row has {longest:,} tokens, and needs {needed / 2**30:.1f} GiB where a device "
            f"has {available / 2**30:.1f}; set a lower value, such as {USUAL_LENGTH}, or use larger devices"
        )
        raise BadInput(Problem(message, "train.max_length"))
    if needed > available:
        ranks.say(f"warning: may need {needed / 2**30:.1f} GiB, and a device has {available / 2**30:.1f} GiB")
    if plain := why_plain(recipe, shape.family, images):
        ranks.say(f"training on the plain path, which is slower: {plain}")
    native = not (plain or device.is_gpu) and _has_kernels()
    attentions = [] if plain else _packed_attentions(recipe, device, precision, native)
    kernels = CheckedKernels(next(iter(attentions), None))
    if device.is_gpu:
        kernels = prove_kernels(config, DTYPES[precision], attentions, recipe.method)
    return ExecutionPlan(
        precision=precision,
        attention=_attention(recipe, config, device, fast=not plain),
        packed_attention=kernels.attention,
        native=native,
        layout=layout,
        micro_batch_tokens=footprint.token_budget(layout),
        kernels=kernels,
        footprint=footprint,
        matrix_rate=pace.flops,
        gather_to_generate=footprint.gathers_to_sample(layout, available),
        sampling=footprint.sampling(layout, available, torch.backends.mkldnn.is_available()),
    )


def weakest_device() -> Device:
    """Every rank must call this."""
    return Device(ranks.on_gpu(), all(ranks.gather(has_fast_bf16())), min(ranks.gather(device_memory())))


def choose_precision(device: Device, asked: str, earlier: str | None, family: Family) -> str:
    """A resumed run keeps its earlier precision."""
    wanted = earlier or asked
    if wanted == "fp16" and not device.is_gpu:
        ranks.say("fp16 needs a GPU; training in fp32")
    if wanted == "bf16" and not device.has_bf16:
        kind = "GPU" if device.is_gpu else "CPU"
        fix = f"the run began in it, so resume on a {kind} that has it" if earlier else "use auto"
        if device.is_gpu:
            raise BadInput(Problem(f"this GPU has no bf16; {fix}", "train.precision"))
        ranks.say(f"warning: this CPU has no bf16, which can make training 100 times slower; {fix}")
    precision = device.precision_for(wanted, family)
    if device.is_gpu and precision != "bf16" and wanted != "fp32" and family.overflows_in_fp16:
        ranks.say(
            f"warning: {family} models overflow in fp16, so they need bf16 or fp32; training in {precision}"
        )
    return precision


def has_fast_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False) if ranks.on_gpu() else cpu_has_bf16()


def device_memory() -> int:
    if ranks.on_gpu():
        return int(torch.cuda.get_device_properties(ranks.device()).total_memory)
    total = int(psutil.virtual_memory().total)
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return total // ranks.on_this_node()


def _has_kernels() -> bool:
    if missing := next(filter(None, ranks.gather(why_missing())), None):
        ranks.say(f"training with PyTorch's kernels, which is slower; ours need g++ with OpenMP: {missing}")
    return not missing


def _packed_attentions(recipe: Recipe, device: Device, precision: str, native: bool) -> list[str]:
    """Returns the kernel that the run asks for, and then those to fall back on."""
    attention, has_flash = recipe.compute.attention, device.is_gpu and device.has_bf16 and precision != "fp32"
    if attention == "flash" and not has_flash:
        ranks.say("flash attention needs 16 bits, and a GPU that has bf16; choosing as for attention: auto")
    if attention in ("eager", "sdpa"):
        return [attention]
    if device.is_gpu:
        return ["flash", "efficient", "sdpa"] if has_flash else ["efficient", "sdpa"]
    return ["native" if native else "sdpa"]


def _attention(recipe: Recipe, config: PreTrainedConfig, device: Device, fast: bool) -> str | None:
    attention = recipe.compute.attention
    if attention == "flash" and not fast:
        if device.is_gpu and find_spec("flash_attn"):
            return "flash_attention_2"
        ranks.say("flash-attn needs a GPU and its package; using PyTorch's own attention kernels")
    if attention in ("eager", "sdpa"):
        return attention
    # SDPA leaves out the cap that Gemma 2 puts on its attention scores.
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def shape_in_pod(config: PreTrainedConfig, trust_remote_code: bool, adapter: Any = None) -> ModelShape:
    """`adapter` is the config of an earlier one, which the run trains further."""
    shape = _of_base(config, trust_remote_code)
    return with_adapter(shape, adapter.to_dict()) if adapter else shape


def _of_base(config: PreTrainedConfig, trust_remote_code: bool) -> ModelShape:
    stated = config.to_dict()
    with suppress(UnknownShape):
        return shape_of(stated)
    with torch.device("meta"):
        model = loader_for(config).from_config(config, trust_remote_code=trust_remote_code)
    with suppress(UnknownShape):
        return shape_from_weights(stated, {name: weight.shape for name, weight in model.named_parameters()})
    return roughly(stated, model.num_parameters())
