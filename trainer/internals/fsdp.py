"""Uses the private parts of PyTorch's FSDP2, and of the loaders that give it its weights."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch


def shard_of(tensor: Any) -> Any:
    """Returns what this rank holds of a tensor: always the same object, so that an optimizer can own it."""
    return getattr(tensor, "_local_tensor", tensor)


def initialise(root: Any) -> None:
    """FSDP notes which weights are trained at its first pass, and that may be a frozen reference's."""
    root._get_fsdp_state()._lazy_init()


@contextmanager
def without_hooks(unit: Any) -> Iterator[None]:
    """Within, a sharded module neither gathers nor frees its weights when it is called."""
    state = unit._get_fsdp_state()
    with patch.dict(unit._forward_pre_hooks), patch.dict(unit._forward_hooks):
        del unit._forward_pre_hooks[state._pre_forward_hook_handle.id]
        del unit._forward_hooks[state._post_forward_hook_handle.id]
        yield


@contextmanager
def after_each_weight(callback: Callable[[Any, str], None]) -> Iterator[None]:
    """Has `from_pretrained` read one weight at a time, and call back with the model and that weight's name.

    The weight is converted, unpacked or quantised by then.
    """
    from transformers import core_model_loading, modeling_utils

    set_weight = core_model_loading.set_param_for_module

    def set_and_call_back(model: Any, name: str, *arguments: Any) -> None:
        set_weight(model, name, *arguments)
        callback(model, name)

    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch.object(core_model_loading, "set_param_for_module", set_and_call_back),
        patch.object(modeling_utils, "caching_allocator_warmup"),  # which reserves room for the whole model
    ):
        yield


@contextmanager
def around_each_new_adapter(context: Callable[[Any], AbstractContextManager[None]]) -> Iterator[None]:
    """Has PEFT enter the context of each layer while it gives that layer an adapter."""
    from peft import LoraModel

    adapt = LoraModel._create_and_replace

    def adapt_within(model: Any, config: Any, name: str, layer: Any, *arguments: Any, **named: Any) -> None:
        with context(layer):
            adapt(model, config, name, layer, *arguments, **named)

    with patch.object(LoraModel, "_create_and_replace", adapt_within):
        yield
