"""Picks the class that loads a checkpoint, as a language or reward model, and finds its head and towers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, load_peft_weights
from safetensors.torch import save_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    logging,
)

from trainer.distributed.sharding import gathered
from trainer.sources.locations import ModelSource
from trainer.spec.training import OUTPUT_LAYERS


def has_text_class(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING


def loader_for(config: PreTrainedConfig) -> Any:
    """Returns transformers' auto class that gives the class which the config names."""
    kind = type(config)
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return AutoModelForCausalLM
    if has_text_class(config):
        text: Any = MODEL_FOR_CAUSAL_LM_MAPPING[kind]
        whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
        if text is not whole and text.__name__ in (config.architectures or ()):
            return AutoModelForCausalLM
    return AutoModelForImageTextToText


def head_of(model: Any) -> Any:
    """Returns a language model's output layer, or a reward model's head."""
    return model.get_output_embeddings() if model.can_generate() else model.score


def towers(model: Any) -> dict[str, torch.nn.Module]:
    """Returns by name the parts that read images or sound, with their projectors. `model` has no adapter."""
    if model.config.get_text_config() is model.config:
        return {}
    text = model.get_decoder(), head_of(model)
    found = {}
    pending = list(model.named_children())
    for name, module in pending:
        if any(module is part for part in text):
            continue
        if any(inner is part for inner in module.modules() for part in text):
            pending += [(f"{name}.{child}", inner) for child, inner in module.named_children()]
        elif list(module.parameters()):
            found[name] = module
    return found


TASK_TYPE = "SEQ_CLS"  # PEFT's


def has_head(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


class RewardModelLoader:
    """The loader of reward models, in place of an auto class. A new head is zero under every sharding."""

    @staticmethod
    def from_pretrained(path: Any, output_loading_info: bool = False, **options: Any) -> Any:
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # or it reports the head as missing, also where an adapter brings one
        try:
            loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                path, num_labels=1, output_loading_info=True, **options
            )
        finally:
            logging.set_verbosity(verbosity)
        model, loading = loaded
        if not has_head(model.config):
            with gathered(model.score.weight, modify=True):
                torch.nn.init.zeros_(model.score.weight)
            for kind, layers in ("missing_keys", ("score",)), ("unexpected_keys", OUTPUT_LAYERS):
                loading[kind] = [key for key in loading[kind] if not _is_of(key, layers)]
        return loaded if output_loading_info else model


@contextmanager
def adapter_for(model: Any, source: ModelSource, config: LoraConfig) -> Iterator[ModelSource]:
    """Yields the adapter. For a reward model, a language model's is copied, and given a head."""
    if model.can_generate() or config.task_type == TASK_TYPE:
        yield source
        return
    weights = load_peft_weights(source.path, "cpu", revision=source.revision)
    weights = {key: weight for key, weight in weights.items() if not _is_of(key, OUTPUT_LAYERS)}
    weights["base_model.model.score.weight"] = torch.zeros(1, model.score.in_features)
    rows = config.trainable_token_indices
    if isinstance(rows, dict):
        rows = {layer: each for layer, each in rows.items() if not _is_of(layer, OUTPUT_LAYERS)}
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, f"{folder}/adapter_model.safetensors")
        replace(config, task_type=TASK_TYPE, trainable_token_indices=rows).save_pretrained(folder)
        yield ModelSource(folder, None, source.name)


def _is_of(key: str, layers: tuple[str, ...]) -> bool:
    return not set(layers).isdisjoint(key.split("."))
