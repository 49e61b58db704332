"""Merges an adapter one weight at a time, so that the model never has to fit in memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from peft import load_peft_weights
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from transformers import AutoConfig, Conv1D, GenerationConfig
from transformers.quantizers.auto import AutoHfQuantizer

from trainer.datasets.rows import counted, listed
from trainer.distributed import ranks
from trainer.fast.experts import folds_experts, unfold_experts
from trainer.fast.quantised_experts import quantise
from trainer.internals.transformers import name_in_files
from trainer.local.merge_files import StackedWeightFiles
from trainer.local.merge_precision import trained_in
from trainer.local.on_disk import CannotStream, DiskBackedModel, empty_model
from trainer.model.loading import load_adapter
from trainer.model.origin import StartingModel
from trainer.model.quantisation import quantisation
from trainer.model.shards import file_of, write_shards
from trainer.sources.locations import ModelSource
from trainer.spec import Settings

SHARD_BYTES = 2 * 10**9  # at most: they are no larger than the base model's either
PROGRESS_SECONDS = 10
# Settings of PEFT that do more than add a product of two matrices to a layer's weight.
BEYOND_LORA = "use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"


class StreamedMerge:
    """A merge of an adapter into its base that reads and writes one weight at a time."""

    def __init__(self, origin: StartingModel, recipe: Settings) -> None:
        """Raises CannotStream before it has read any weight of the base model."""
        _require_plain(origin, recipe)
        self.origin, self.shards = origin, _files(origin.base, origin.config, origin)
        if not self.shards.files:
            raise CannotStream("its weights aren't safetensors")
        self.base = DiskBackedModel(origin.config, self.shards, origin.loader)
        self.four_bits = _four_bit_weights(origin) if recipe.method == "qlora" else set()
        self.trained_in = trained_in(origin)
        self.with_adapter = load_adapter(self.base.model, origin)
        self.adapted = _adapted_weights(self.with_adapter, self.base.owners)
        # A forward pass looks at a layer's two fused weights several times, and each is slow to make.
        self._stacked = lru_cache(maxsize=2)(self._read_as_trained)
        self.base.attach(self._as_trained)
        self.model = DiskBackedModel(origin.config, self.shards, origin.loader).attach(self._merged)
        self.model.generation_config = _generation_config(origin)
        if unused := self.base.unused:
            count = counted(len(unused), "weight")
            ranks.say(f"{count} of '{origin.base.name}' went unused, here as in training: {listed(unused)}")

    def merge(self) -> Any:
        return self.model

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        """Keeps the base model's keys, which other programs know. Adapted embeddings are untied."""
        keys, config = self.base.keys, empty_model(self.origin.config, self.origin.loader).config
        uses = Counter(keys.values())
        names = {key: name for name, key in keys.items()}
        if any(uses[keys[name]] > 1 for name in self.adapted):
            names = {name_in_files(self.model, n) if uses[key] > 1 else key: n for n, key in keys.items()}
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        write_shards(self._tensors(names, dtype), folder, min(SHARD_BYTES, self.shards.largest_bytes))
        config.architectures = [type(self.model).__name__]
        for each in config, *filter(None, (getattr(config, name) for name in config.sub_configs)):
            each.dtype = dtype
        config.save_pretrained(folder)
        self.model.generation_config.save_pretrained(folder)

    def reopen(self, folder: Path) -> Any:
        config = AutoConfig.from_pretrained(folder)
        saved = DiskBackedModel(
            config, _files(ModelSource(str(folder)), config, self.origin), self.origin.loader
        )
        return saved.attach(saved.read)

    def _tensors(self, names: dict[str, str], dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        shown = monotonic()
        for done, (key, name) in enumerate(names.items()):
            if monotonic() - shown > PROGRESS_SECONDS:
                shown = monotonic()
                ranks.say(f"wrote {done:,} of {len(names):,} weights")
            weight = self._merged(name)
            weight = weight.to(dtype) if weight.is_floating_point() else weight
            yield from self.shards.as_stored(key, weight)

    def _as_trained(self, name: str) -> torch.Tensor:
        is_stacked = len(self.shards.shapes[self.base.keys[name]]) == 3
        return self._stacked(name) if is_stacked else self._read_as_trained(name)

    def _read_as_trained(self, name: str) -> torch.Tensor:
        """A QLoRA adapter has learnt on the rounded weights, so those are the ones that it is added to."""
        weight = self.base.read(name)
        if name not in self.four_bits:
            return weight
        weight, is_transposed = weight.to(self.trained_in), isinstance(self.base.owners[name], Conv1D)
        return (_rounded(weight.T).T if is_transposed else _rounded(weight)).float()

    def _merged(self, name: str) -> torch.Tensor:
        if name not in self.adapted:
            return self._as_trained(name)
        with torch.no_grad():
            update: torch.Tensor = self.adapted[name].get_delta_weight("default")
            return self._as_trained(name) + update


def _files(source: ModelSource, config: Any, origin: StartingModel) -> StackedWeightFiles:
    return StackedWeightFiles(source, empty_model(config, origin.loader))


def _adapted_weights(with_adapter: Any, owners: dict[str, torch.nn.Module]) -> dict[str, Any]:
    """Returns PEFT's layer for each adapted weight. Its folding of experts can't take weights on disk."""
    unfold_experts(with_adapter)
    layers: list[Any] = [each for each in with_adapter.modules() if isinstance(each, LoraLayer)]
    if any(layer.lora_variant for layer in layers):
        raise CannotStream("the adapter is a variant of LoRA")
    if folds_experts(with_adapter):
        raise CannotStream("the adapter is on experts of an unusual layout")
    places = {(each.get_base_layer(), getattr(each, "parameter_name", "weight")): each for each in layers}
    found = {name: places.get((owner, name.rpartition(".")[2])) for name, owner in owners.items()}
    return {name: layer for name, layer in found.items() if layer is not None}


def _require_plain(origin: StartingModel, recipe: Settings) -> None:
    if recipe.trust_remote_code and getattr(origin.config, "auto_map", None):
        raise CannotStream("it runs code of its own")
    if getattr(origin.config, "quantization_config", None):
        raise CannotStream("its files are quantised")
    adapter = origin.adapter
    beyond = [name for name in BEYOND_LORA if getattr(adapter, name)]
    beyond += ["init_lora_weights"] if adapter.init_lora_weights not in (True, False, "gaussian") else []
    if beyond:
        raise CannotStream(f"the adapter sets {beyond[0]}")
    if Path(origin.source.path, "adapter_model.safetensors").is_file():
        with suppress(SafetensorError):  # which loading the adapter explains
            if whole := [key for key in load_peft_weights(origin.source.path, "cpu") if ".lora_" not in key]:
                raise CannotStream(f"the adapter replaces {whole[0]}")
    elif Path(origin.source.path, "adapter_model.bin").is_file():
        raise CannotStream("the adapter's weights aren't safetensors")


def _four_bit_weights(origin: StartingModel) -> set[str]:
    """Asks transformers which weights it would quantise."""
    model = empty_model(origin.config, origin.loader)
    settings = quantisation(torch.float32, origin.quantises_experts)
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    quantizer.preprocess_model(model, device_map={"": "cpu"})
    return {name for name, _ in model.named_parameters() if quantizer.param_needs_quantization(model, name)}


def _rounded(weight: torch.Tensor) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    if weight.dim() == 3:
        codes, scales = quantise(weight)
        return scales.unpack(codes)
    settings = quantisation(torch.float32)
    packed, state = quantize_4bit(
        weight.contiguous(),
        compress_statistics=settings.bnb_4bit_use_double_quant,
        quant_type=settings.bnb_4bit_quant_type,
    )
    rounded: torch.Tensor = dequantize_4bit(packed, state)
    return rounded.reshape(weight.shape)


def _generation_config(origin: StartingModel) -> GenerationConfig:
    if file := file_of(origin.base, "generation_config.json"):
        return GenerationConfig.from_pretrained(file.parent)
    return GenerationConfig.from_model_config(origin.config)
