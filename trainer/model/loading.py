"""Loads the model that a run starts from, with its earlier adapter or the config of a new one."""

import re
from contextlib import nullcontext
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors import SafetensorError
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from trainer.datasets.rows import counted, listed
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.internals.bitsandbytes import mend_unpacking_on_cpu
from trainer.internals.peft import expose_bias
from trainer.internals.transformers import forget_unused_renamings, loading_whole, own_key_mapping
from trainer.model.adapters import new_adapter, plain_adapter
from trainer.model.classes import adapter_for, loader_for, towers
from trainer.model.origin import StartingModel
from trainer.model.plan import ExecutionPlan
from trainer.model.quantisation import keep_four_bits_trainable, quantisation
from trainer.model.sharded_loading import (
    adapting_shards,
    is_packed,
    keep_shards,
    loading_in_shards,
    merge_into_shards,
)
from trainer.model.tokens import add_rows, are_new, grow, merged, pieces_of, settle_rows, vocabulary_size
from trainer.runs.folder import ADAPTER_WEIGHTS
from trainer.sizing.model_shape import UNPACKED
from trainer.sources.hub import hub_errors
from trainer.sources.hub_cache import fetch_weights
from trainer.spec import Lora, Recipe
from trainer.spec.training import ALL_LINEAR, OUTPUT_LAYERS, reaches

# Where a model's classes, with and without a vision tower, keep the same layers.
DECODERS = "model", "model.language_model", "language_model.model"


def load_base(origin: StartingModel, trust_remote_code: bool, *, whole: bool = False, **options: Any) -> Any:
    """`whole` refuses a model whose config leaves out some of what its files hold for its layers."""
    base, quantises = origin.base, "quantization_config" in options
    stored = (getattr(origin.config, "quantization_config", None) or {}).get("quant_method")
    if stored == "bitsandbytes":
        mend_unpacking_on_cpu()
    if stored in UNPACKED:
        if quantises:
            message = (
                f"qlora can't start from the {stored} weights of '{base.name}'; use lora, which unpacks them"
            )
            raise BadInput(Problem(message, "method"))
        ranks.say(f"unpacking the {stored} weights of '{base.name}'")
        options["quantization_config"] = AUTO_QUANTIZATION_CONFIG_MAPPING[stored](dequantize=True)
    try:
        with hub_errors("model", base.name):
            fetch_weights(base)
            loaded: Any = origin.loader.from_pretrained(
                base.path,
                revision=base.revision,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                use_kernels=False,  # or each change of mode puts the hub's layers in place of ours
                **options,
            )
    except (OSError, SafetensorError) as error:
        if getattr(error, "errno", None) or base.revision:  # the mount or the hub may come back
            raise
        raise BadInput(Problem(f"can't read the weights: {error}".splitlines()[0], "model")) from None
    model, loading = loaded
    forget_unused_renamings(model)
    if missing := sorted(loading["missing_keys"]):  # which transformers fills with random values
        message = (
            f"'{base.name}' lacks {len(missing)} of its weights, such as {missing[0]}; save or fetch it again"
        )
        raise BadInput(Problem(message, "model"))
    unused = sorted(loading["unexpected_keys"])
    # Unpacking leaves the scales of activations unused.
    if whole and not stored and (parts := _parts_left_out(model, unused)):
        message = (
            f"the config.json of '{base.name}' has no place for {counted(len(parts), 'weight')} of its "
            f"layers ({listed(parts)}); correct it, or save the model without them"
        )
        raise BadInput(Problem(message, "model"))
    if unused:
        ranks.say(f"{counted(len(unused), 'weight')} of '{base.name}' went unused: {listed(unused)}")
    if quantises and model.device.type == "cpu":
        keep_four_bits_trainable(model)
    return model


def _parts_left_out(model: Any, unused: list[str]) -> list[str]:
    """Returns the unused weights that belong to the model's own layers, unlike those of another head."""
    modules = dict(model.named_modules())
    # Such a model has further layers, which predict more than the next token.
    predicts_ahead = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)
    parts = []
    for key in unused:
        owner, _, name = key.rpartition(".")
        has_weight = hasattr(modules.get(owner), "weight")
        is_of_a_layer = has_weight and name.endswith(("bias", "scale", "scale_inv"))
        layer = re.match(r"(.*?)\.\d+(?=\.)", key)
        is_a_further_layer = bool(layer and layer[1] in modules and layer[0] not in modules)
        if is_of_a_layer or (is_a_further_layer and not predicts_ahead):
            parts.append(key)
    return parts


def load_adapter(model: Any, origin: StartingModel, **options: Any) -> Any:
    """Loads all of the adapter's weights, or refuses it."""
    source = origin.source
    name = source.name or source.path
    if not source.revision and not any(Path(source.path, file).is_file() for file in ADAPTER_WEIGHTS):
        raise BadInput(Problem(f"'{name}' has no {ADAPTER_WEIGHTS[0]}; save or fetch it again", "model"))
    if origin.adapter.trainable_token_indices or origin.adapter.modules_to_save:  # as AutoPeftModel does
        grow(model, vocabulary_size(source))
    if origin.loading > 1:
        options |= {"strict_adapter_check": "error", "key_mapping": _key_mapping(model)}
    try:
        with adapter_for(model, source, origin.adapter) as own:
            return PeftModel.from_pretrained(model, own.path, revision=own.revision, **options)
    except (SafetensorError, UnpicklingError, EOFError) as error:
        cause = str(error).partition("\n")[0]
        message = f"the weights of '{name}' can't be read ({cause}); save or fetch it again"
    except (RuntimeError, ValueError) as error:
        if not (misfit := _misfit(error)):
            raise
        message = f"'{name}' doesn't fit its base model, '{origin.base.name}': {misfit}"
    raise BadInput(Problem(message, "model"))


def _key_mapping(model: Any) -> dict[str, str] | None:
    modules = dict(model.named_modules())
    home = next((name for name in DECODERS if f"{name}.layers" in modules), None)
    others = "|".join(re.escape(name) for name in DECODERS)
    ours = {rf"^({others})\.(?=layers\.|embed_tokens\.|norm\.)": f"{home}."}
    return ours | own_key_mapping(model) if home else None


def _misfit(error: Exception) -> str | None:
    """Shortens PEFT's and torch's errors for weights that don't load. Returns None for any other."""
    kinds = {
        "it lacks": re.search(r"missing adapter keys: \[(.*?)\]", str(error)),
        "the model has no place for": re.search(r"unexpected adapter keys: \[(.*?)\]", str(error)),
    }
    keys = {kind: re.findall(r"'(.*?)'", found[1]) for kind, found in kinds.items() if found}
    if sizes := re.findall(r"size mismatch for (\S+):", str(error)):
        keys["the model has other sizes for"] = sizes
    if keys:
        return "; ".join(
            f"{kind} {counted(len(each), 'weight')}: {listed(each)}" for kind, each in keys.items()
        )
    if "with key_mapping" in str(error):
        return "its weights' names don't begin with base_model, as those that PEFT saves do"
    return str(error).splitlines()[0] if isinstance(error, ValueError) else None


def load_for_training(
    recipe: Recipe, plan: ExecutionPlan, origin: StartingModel
) -> tuple[Any, LoraConfig | None]:
    """Returns the model, and a new adapter's config for TRL. An earlier adapter is trained further."""
    has_own_class = recipe.trust_remote_code or origin.is_reward_model
    if origin.loader is not loader_for(origin.config) and not has_own_class:
        ranks.say("as before, the vision tower is left out: the result loads only with AutoModelForCausalLM")
    if recipe.method == "full":
        model = load_whole(recipe, plan, origin)
        if frozen := _frozen(model, origin, recipe):
            ranks.say(f"keeping {', '.join(frozen)} frozen (not the language model)")
        for tower in frozen.values():
            tower.requires_grad_(False)
        return model, None
    expose_bias()
    pieces, sharded = pieces_of(recipe, origin.source), plan.layout.gathers_by_module
    if origin.adapter:
        _require_trainable(recipe, origin, are_new(pieces), sharded)
    model = _load_base_in_shards(recipe, plan, origin, plan.dtype)
    if origin.adapter:  # ZeRO-3 wants one type throughout
        with adapting_shards(recipe, plan.layout, origin):
            model = load_adapter(model, origin, is_trainable=True, autocast_adapter_dtype=not sharded)
        settle_rows(model)
        return model, None
    if origin.loading == 1:
        return model, plain_adapter(recipe.lora)
    frozen, rows = _frozen(model, origin, recipe), add_rows(model, pieces)
    return model, new_adapter(recipe.lora, model, frozen, rows, origin.divides_rank)


def _frozen(model: Any, origin: StartingModel, recipe: Recipe) -> dict[str, torch.nn.Module]:
    """Returns the parts that neither an adapter nor full training changes."""
    found = towers(model) if origin.loading > 1 else {}
    return {name: each for name, each in found.items() if "audio" in name or not recipe.images.train_tower}


def load_whole(recipe: Recipe, plan: ExecutionPlan, origin: StartingModel, trained: bool = True) -> Any:
    """Loads all weights and merges an earlier adapter. Updates need fp32, of which ZeRO keeps a copy."""
    layout = plan.layout
    in_fp32 = not layout.shards_optimizer or (trained and not layout.has_master_weights)
    dtype = torch.float32 if in_fp32 else plan.dtype
    merges_whole = origin.adapter and layout.gathers_by_module  # Nothing merges into ZeRO-3's partitions.
    with loading_whole() if merges_whole else nullcontext():
        if merges_whole:
            options = _options(recipe, plan, origin, dtype)
            model = load_base(origin, recipe.trust_remote_code, whole=origin.loading > 2, **options)
        else:
            model = _load_base_in_shards(recipe, plan, origin, dtype)
        if origin.adapter:
            with adapting_shards(recipe, layout, origin):
                model = load_adapter(model, origin)
            merge_into_shards(model, layout)
            model = merged(model).requires_grad_(True)
        add_rows(model, pieces_of(recipe, origin.source))
    return model if trained else model.requires_grad_(False)


def _load_base_in_shards(
    recipe: Recipe, plan: ExecutionPlan, origin: StartingModel, dtype: torch.dtype
) -> Any:
    options = _options(recipe, plan, origin, dtype)
    unpacks_shards = plan.layout.shards_weights and is_packed(origin)
    if unpacks_shards:  # Each rank unpacks every weight, which only a GPU does quickly.
        options["device_map"] = {"": ranks.device()}
    with loading_whole() if unpacks_shards else nullcontext(), loading_in_shards(recipe, plan.layout, origin):
        model = load_base(origin, recipe.trust_remote_code, whole=origin.loading > 2, **options)
    if unpacks_shards and plan.layout.gathers_by_module:  # ZeRO-3 wants the weights outside the layers too
        keep_shards(model, plan.layout)
    return model


def _options(
    recipe: Recipe, plan: ExecutionPlan, origin: StartingModel, dtype: torch.dtype
) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": plan.attention}
    if recipe.method == "qlora":
        settings = quantisation(dtype, origin.quantises_experts)
        options |= {"quantization_config": settings, "device_map": {"": ranks.device()}}
    return options


def _require_trainable(recipe: Recipe, origin: StartingModel, new_tokens: bool, sharded: bool) -> None:
    """Refuses settings with which an earlier adapter can't be trained further."""
    name, merge = f"'{origin.source.name}'", "`tunestack merge` it first"
    if recipe.lora != Lora() and not _describes(recipe.lora, origin.adapter):
        own = "which is trained further with its own settings; remove the lora block"
        raise BadInput(Problem(f"{name} is an adapter of rank {origin.adapter.r}, {own}, or {merge}", "lora"))
    if new_tokens:
        raise BadInput(
            Problem(f"{name} is an adapter, which can't take new tokens; {merge}", "special_tokens")
        )
    if origin.adapter.trainable_token_indices and sharded:
        message = f"can't shard {name}, which has rows for its own tokens; use fsdp, or merge it"
        raise BadInput(Problem(message, "compute.sharding"))
    if recipe.images.train_tower:
        raise BadInput(
            Problem(f"{name} is an adapter, which keeps its layers; {merge}", "images.train_tower")
        )


def _describes(lora: Lora, earlier: Any) -> bool:
    """Tells whether the recipe's `lora` block has the settings of an earlier adapter."""
    layers = [*earlier.target_modules, *(f".{name}" for name in earlier.target_parameters or ())]
    reached = [(t, name) for t in lora.targets for name in layers if reaches(t, name) or reaches(name, t)]
    same = {t for t, _ in reached} == set(lora.targets) and {name for _, name in reached} == set(layers)
    asked = lora.rank, lora.alpha, lora.dropout, lora.dora, lora.rslora
    own = earlier.r, earlier.lora_alpha, earlier.lora_dropout, earlier.use_dora, earlier.use_rslora
    kept = [*(earlier.modules_to_save or ()), *(OUTPUT_LAYERS if earlier.ensure_weight_tying else ())]
    saves = all(any(reaches(each, name) for name in kept) for each in lora.modules_to_save)
    return asked == own and saves and (same or lora.targets == (ALL_LINEAR,))
