"""Builds a model that reads each weight from its file when it is used, so that any size fits in memory."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModelForCausalLM, PreTrainedConfig

from trainer.internals.transformers import names_in_class
from trainer.model.shards import WeightFiles


class CannotStream(Exception):
    """The error that says why a model or an adapter has to be loaded whole."""


def empty_model(config: PreTrainedConfig, loader: Any = AutoModelForCausalLM) -> Any:
    """Returns the model with its parameters on the meta device, and its computed buffers in place."""
    with init_empty_weights(include_buffers=False):
        return loader.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False).eval()


class DiskBackedModel:
    """A model whose weights stay in their files, and are read as they are used.

    `model` has placeholders for weights, so an adapter can be added to it. `attach` makes it run.
    """

    def __init__(
        self, config: PreTrainedConfig, shards: WeightFiles, loader: Any = AutoModelForCausalLM
    ) -> None:
        self.model, self.shards = empty_model(config, loader), shards
        state = self.model.state_dict()
        found = names_in_class(self.model, shards.files)
        self.unused = sorted(key for key, name in found.items() if name not in state)
        self.keys = {name: key for key, name in found.items() if name and name in state}
        """The key in the files of each of the model's weights. Tied weights share one."""
        for one, other in self.model.all_tied_weights_keys.items():
            if key := self.keys.get(one) or self.keys.get(other):
                self.keys = {one: key, other: key} | self.keys
        self.owners: dict[str, torch.nn.Module] = {}
        for name, weight in state.items():
            if name not in self.keys or shards.shapes[self.keys[name]] != weight.shape:
                raise CannotStream(f"its files don't hold {name} in the form that its class uses")
            path, _, attribute = name.rpartition(".")
            self.owners[name] = self.model.get_submodule(path)
            if weight.is_meta:
                placeholder = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
                setattr(self.owners[name], attribute, torch.nn.Parameter(placeholder, requires_grad=False))

    def read(self, name: str) -> torch.Tensor:
        return self.shards.read(self.keys[name])

    def attach(self, read: Callable[[str], torch.Tensor]) -> Any:
        """Makes every use of a weight call `read` with its name, and returns the model."""
        for name, owner in self.owners.items():
            register_parametrization(owner, name.rpartition(".")[2], _Read(partial(read, name)), unsafe=True)
        return self.model


class _Read(torch.nn.Module):
    """A parametrization that reads one weight from its file each time that it is used."""

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        super().__init__()
        self.read = read

    def forward(self, _placeholder: torch.Tensor) -> torch.Tensor:
        return self.read()
