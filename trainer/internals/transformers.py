"""Uses transformers' private parts. It imports transformers only when called, since `check` has none."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from types import FunctionType, MethodType
from typing import Any


def attention_of(model: Any) -> Any:
    return model.config._attn_implementation


def set_attention(model: Any, name: str) -> None:
    model.config._attn_implementation = name


def serve_parses_calls(tokenizer: Any, config: Any) -> bool:
    """Tells whether `transformers serve` would hand this model's tool calls to a client as calls."""
    from transformers.cli.serving.utils import get_response_template

    return get_response_template(tokenizer, config) is not None


def processor_needs_torchvision(config: Any) -> bool:
    """Tells whether the model's processor loads only with torchvision, whether or not this machine has it."""
    from transformers import PROCESSOR_MAPPING

    try:
        processor: Any = PROCESSOR_MAPPING.get(type(config), None)
        parts = processor.get_attributes() if processor else ()
    except ImportError:
        return True
    return "video_processor" in parts or "torchvision" in getattr(processor, "__backends", ())


def own_key_mapping(model: Any) -> dict[str, str]:
    """Returns the patterns by which the model's class renames a checkpoint's keys."""
    return getattr(model, "_checkpoint_conversion_mapping", {})


def names_in_class(model: Any, keys: Iterable[str]) -> dict[str, str | None]:
    """Returns the name under which each of a checkpoint's keys loads; None if it is fused or split first."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    names: dict[str, str | None] = {}
    for key in keys:
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        names[key] = key if name not in state and key in state else None if converted else name
    return names


def fusions_of(model: Any, keys: Iterable[str]) -> dict[str, tuple[list[str], Callable[..., Any]]]:
    """Finds the weights that loading makes of several of a checkpoint's, such as stacked experts.

    For each it returns their keys, and a function that makes it with a given reader of keys.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    mapping, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    parts: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if pattern and name in state and len(by_pattern[pattern].target_patterns) == 1:
            parts.setdefault(name, {})[key] = pattern

    def fuse(name: str, read: Callable[[str], Any]) -> Any:
        converter: Any = deepcopy(by_pattern[next(iter(parts[name].values()))])
        for key, pattern in parts[name].items():
            converter.add_tensor(name, key, pattern, partial(read, key))
        fused: Any = converter.convert(name, model=model, config=model.config)[name]
        return fused[0] if isinstance(fused, list) else fused

    return {name: (list(own), partial(fuse, name)) for name, own in parts.items() if len(own) > 1}


def as_in_files(model: Any, name: str, weight: Any) -> dict[str, Any]:
    """Returns the tensors that transformers saves a weight as, in the family's usual files."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, {name: weight}))


def forget_unused_renamings(model: Any) -> None:
    """Saving undoes the renamings of loading. Under ZeRO-3 it would also undo those that didn't apply."""
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [each for each in conversions if each.was_used()]


def name_in_files(model: Any, name: str) -> str:
    """Returns the key that transformers saves a weight under, in the family's usual files."""
    import torch

    return next(iter(as_in_files(model, name, torch.empty(0))))


def compile_chat_template(source: str) -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


def wrap_rotary_embedding(attention: Any, wrapper: Callable[..., Any]) -> None:
    """Gives one layer a copy of its `forward` that calls `wrapper(apply_rotary_pos_emb, ...)` instead."""
    own = inspect.unwrap(type(attention).forward)
    if rotate := own.__globals__.get("apply_rotary_pos_emb"):
        names = own.__globals__ | {"apply_rotary_pos_emb": partial(wrapper, rotate)}
        attention.forward = MethodType(FunctionType(own.__code__, names, None, own.__defaults__), attention)


def load_four_bits_with(quantizer: Any) -> None:
    """Replaces the quantizer of bitsandbytes' 4 bits. Under another name, `Trainer` wouldn't know it."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    AUTO_QUANTIZER_MAPPING["bitsandbytes_4bit"] = quantizer


def has_standard_experts(layer: Any) -> bool:
    """Tells whether a layer is two projections around a gate, which transformers' `ExpertsInterface` runs."""
    from transformers.integrations import moe

    code = getattr(type(layer).forward, "__code__", None)
    if not code or code.co_filename != moe.__file__ or "forward" in vars(layer):
        return False
    names = {"gate_up_proj" if layer.has_gate else "up_proj", "down_proj"}
    names |= {f"{name}_bias" for name in names if layer.has_bias}
    has_no_others = {name for name, _ in layer.named_parameters()} == names  # such as the scales of FP8
    return has_no_others and not layer.has_post_expert_norm and not layer._is_expert_parallel


def experts_activation(experts: Any) -> Any:
    """Returns the function between the two projections, which knows how gate and value are laid out."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def grouped_product(rows: Any, matrices: Any, ends: Any) -> Any:
    """Calls torch's `grouped_mm`, or a loop on a device that lacks it."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(rows, matrices, ends)


def prefers_batched_experts(experts: Any, x: Any, chosen: Any) -> bool:
    """On a GPU, a copy of its expert for each row is faster for few tokens, and fits in a CUDA graph."""
    from transformers.integrations.moe import get_best_experts_implementation

    return get_best_experts_implementation(experts, x, chosen) == "batched_mm"


@contextmanager
def loading_whole() -> Iterator[None]:
    """Models loaded within aren't sharded by ZeRO-3, and one rank may load them alone."""
    from transformers.integrations import deepspeed as integration

    active = integration._hf_deepspeed_config_weak_ref
    integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = active


def complete_generation_config(model: Any, config: Any) -> Any:
    """Fills in what `generate` would: the model's own settings, and then the defaults."""
    return model._prepare_generation_config(config)[0]


def generation_defaults() -> dict[str, Any]:
    from transformers import GenerationConfig

    return GenerationConfig._get_default_generation_params()


def logits_processors(model: Any, config: Any) -> Any:
    """Returns those that `generate` would apply, but for any that need the prompts or their length."""
    return model._get_logits_processor(config, input_ids_seq_length=1, device=model.device)


def to_device(trainer: Any, inputs: dict[str, Any]) -> Any:
    from transformers import Trainer

    return Trainer._prepare_inputs(trainer, inputs)


def as_model_inputs(trainer: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Moves tensors that the model takes, such as pixels. Under ZeRO, floats get the weights' type."""
    from transformers import Trainer

    return {name: Trainer._prepare_input(trainer, tensor) for name, tensor in tensors.items()}


class KeepsPrecision:
    """A mixin that has `Trainer` move a batch as it is. Under ZeRO it would round the loss's own inputs."""

    args: Any

    def _prepare_input(self, data: Any) -> Any:
        if hasattr(data, "is_floating_point"):
            return data.to(self.args.device)
        return super()._prepare_input(data)  # type: ignore[misc]


class StartsAtStep:
    """A mixin that has `Trainer` start its count of steps at `steps_done`."""

    steps_done: int
    state: Any

    def _init_training_state(self, *arguments: Any) -> Any:
        position = super()._init_training_state(*arguments)  # type: ignore[misc]
        self.state.global_step = self.steps_done
        return position
