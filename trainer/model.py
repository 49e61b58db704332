"""Finding and loading the model that a run starts from."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
)
from transformers.utils import find_adapter_config_file

from trainer import ranks, sharding
from trainer.errors import BadInput, Problem, suggest
from trainer.hardware import Setup
from trainer.recipe import Lora, Recipe
from trainer.sources import ModelSource, hub_errors, resolve_model
from trainer.tokenizer import stop_token_ids

ALL_LINEAR = ("all-linear",)


@dataclass(frozen=True)
class Origin:
    source: ModelSource  # what `model` names, and where the tokenizer is
    base: ModelSource  # the whole model: the same, unless `source` is an adapter
    config: PreTrainedConfig
    adapter: Any  # the adapter's LoraConfig, or None

    @property
    def hub_id(self) -> str | None:
        return self.base.path if self.base.revision else None

    def name_base_of(self, model: Any) -> None:
        """Tell whoever loads the adapter where its base is, if possible in terms that outlive this pod."""
        if isinstance(model, PeftModel):
            config = model.peft_config["default"]
            downloaded = self.base.name if self.base.name.startswith("gs://") else None
            config.base_model_name_or_path = self.hub_id or downloaded or str(Path(self.base.path).absolute())
            config.revision = self.base.revision


def find_origin(
    model: str, trust_remote_code: bool, revision: str | None = None, base: str | None = None
) -> Origin:
    """`base` overrides the one that an adapter names."""
    source = whole = resolve_model(model, revision)
    adapter = None
    if file := find_adapter_config_file(source.path, revision=source.revision):
        adapter = LoraConfig.from_pretrained(str(Path(file).parent))
        if not isinstance(adapter, LoraConfig):
            raise BadInput(Problem(f"'{model}' is an adapter, but not a LoRA; name a whole model", "model"))
        whole = resolve_model(base) if base else _base_of(adapter)
    try:
        config = AutoConfig.from_pretrained(
            whole.path, revision=whole.revision, trust_remote_code=trust_remote_code
        )
    except ValueError as error:
        remote = "trust_remote_code" in str(error)
        reason = "it runs code of its own; read it, then set trust_remote_code: true" if remote else error
        raise BadInput(Problem(f"can't load '{whole.name}': {reason}".splitlines()[0], "model")) from None
    remote = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not remote:
        raise BadInput(
            Problem(f"'{whole.name}' is a {config.model_type}, not a causal language model", "model")
        )
    return Origin(source, whole, config, adapter)


def _base_of(adapter: LoraConfig) -> ModelSource:
    try:
        return resolve_model(str(adapter.base_model_name_or_path), adapter.revision)
    except BadInput as error:
        fix = (
            "the adapter's base model isn't where it was; `tunestack merge --base MODEL` takes its new place"
        )
        raise BadInput(*error.problems, Problem(fix, "model")) from None


def load_base(origin: Origin, trust_remote_code: bool, **options: Any) -> Any:
    base = origin.base
    try:
        with hub_errors("model", base.name):
            model, loading = AutoModelForCausalLM.from_pretrained(
                base.path,
                revision=base.revision,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                **options,
            )
    except (OSError, SafetensorError) as error:
        if getattr(error, "errno", None) or base.revision:  # the mount or the hub may come back
            raise
        raise BadInput(Problem(f"can't read the weights: {error}".splitlines()[0], "model")) from None
    if missing := sorted(loading["missing_keys"]):  # which transformers fills with random values
        message = (
            f"'{base.name}' lacks {len(missing)} of its weights, such as {missing[0]}; save or fetch it again"
        )
        raise BadInput(Problem(message, "model"))
    return model


def load_adapter(model: Any, origin: Origin, **options: Any) -> Any:
    return PeftModel.from_pretrained(model, origin.source.path, revision=origin.source.revision, **options)


def load_for_training(recipe: Recipe, setup: Setup, origin: Origin) -> tuple[Any, LoraConfig | None]:
    """The model, and the config of an adapter for TRL to add. An earlier adapter is trained further."""
    if recipe.method == "full":
        # Updates are made in fp32: under ddp to the weights themselves, under ZeRO to its own copy.
        return _load_merged(
            recipe, setup, origin, torch.float32 if setup.layout.sharding == "ddp" else setup.dtype
        ), None
    _check_adapter(recipe.lora, origin)
    model = load_base(origin, recipe.trust_remote_code, **_options(recipe, setup, setup.dtype))
    if origin.adapter:
        sharded = setup.layout.sharding == "zero3"  # which wants one type throughout
        return load_adapter(model, origin, is_trainable=True, autocast_adapter_dtype=not sharded), None
    return model, _new_adapter(recipe.lora, model)


def add_stop_tokens(model: Any, tokenizer: Any) -> None:
    """Generation must stop where the trained answers do."""
    own = model.generation_config.eos_token_id or []
    stops = [*stop_token_ids(tokenizer), *([own] if isinstance(own, int) else own)]
    model.generation_config.eos_token_id = list(dict.fromkeys(stops))


def load_reference(recipe: Recipe, setup: Setup, origin: Origin) -> Any:
    return _load_merged(recipe, setup, origin, setup.dtype).requires_grad_(False)


def _load_merged(recipe: Recipe, setup: Setup, origin: Origin, dtype: torch.dtype) -> Any:
    options = _options(recipe, setup, dtype)
    if not origin.adapter:
        return load_base(origin, recipe.trust_remote_code, **options)
    with sharding.loading_whole():
        model = load_adapter(load_base(origin, recipe.trust_remote_code, **options), origin)
    return model.merge_and_unload().requires_grad_(True)


def quantisation(dtype: torch.dtype) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _options(recipe: Recipe, setup: Setup, dtype: torch.dtype) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": setup.attention}
    if recipe.method == "qlora":
        options |= {"quantization_config": quantisation(dtype), "device_map": {"": ranks.device()}}
    return options


def _check_adapter(lora: Lora, origin: Origin) -> None:
    if origin.adapter and lora != Lora():
        earlier = origin.adapter
        layers = {name.rpartition(".")[2] for name in earlier.target_modules}
        if (lora.rank, lora.alpha, lora.dropout) != (earlier.r, earlier.lora_alpha, earlier.lora_dropout) or (
            lora.targets != ALL_LINEAR and set(lora.targets) != layers
        ):
            message = (
                f"'{origin.source.name}' is an adapter of rank {earlier.r}, which is trained further "
                "with its own settings; remove the lora block, or `tunestack merge` it first"
            )
            raise BadInput(Problem(message, "lora"))


def _new_adapter(lora: Lora, model: Any) -> LoraConfig:
    head = model.get_output_embeddings()
    layers = [
        f".{name}" for name, layer in model.named_modules() if hasattr(layer, "weight") and layer is not head
    ]
    known = {name.rpartition(".")[2] for name in layers if "norm" not in name and ".ln_" not in name}
    unknown = [target for target in lora.targets if not any(name.endswith(f".{target}") for name in layers)]
    if unknown and lora.targets != ALL_LINEAR:
        messages = (
            f"the model has no layer '{name}' to adapt; {suggest(name, {*known, *ALL_LINEAR})}"
            for name in unknown
        )
        raise BadInput(*(Problem(message, "lora.targets") for message in messages))
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=ALL_LINEAR[0] if lora.targets == ALL_LINEAR else list(lora.targets),
    )
