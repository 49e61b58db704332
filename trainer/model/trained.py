"""Loads a trained model and its tokenizer to generate with, and says how another program must."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig

from trainer.card.saved import Adapter, Prompting, SavedModel
from trainer.chat.tokenizer import generation_stops, load_plain_tokenizer
from trainer.chat.vllm_parsers import parser_options
from trainer.distributed import ranks
from trainer.fast.experts import unfold_experts
from trainer.fast.quantised_experts import is_quantised
from trainer.model.loading import load_adapter, load_base
from trainer.model.origin import StartingModel
from trainer.model.plan import DTYPES, has_fast_bf16
from trainer.model.quantisation import quantisation
from trainer.model.shards import file_of
from trainer.model.tokens import add_rows, are_new, merged, pieces_of
from trainer.runs.folder import read_json
from trainer.spec import Settings


def saved_tokenizer(origin: StartingModel, trust_remote_code: bool) -> Any:
    own = Path(origin.source.path, "tokenizer_config.json").is_file()  # a script may save an adapter alone
    return load_plain_tokenizer(origin.source if own else origin.base, trust_remote_code)


def load_to_generate(origin: StartingModel, recipe: Settings, precision: str) -> Any:
    """Loads it in the run's precision if this machine has that, and otherwise in fp32."""
    supported = has_fast_bf16() if precision == "bf16" else ranks.on_gpu()
    dtype = DTYPES[precision if supported else "fp32"]
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": ranks.device()}}
    if recipe.method == "qlora":
        options["quantization_config"] = quantisation(dtype, origin.quantises_experts)
    model = load_base(origin, recipe.trust_remote_code, **options)
    model = load_adapter(model, origin) if origin.adapter else model
    if are_new(pieces := pieces_of(recipe, origin.source)):  # in the model that the run began with
        model = merged(model) if origin.adapter else model
        add_rows(model, pieces)
    unfold_experts(model)
    return model


def saved_model(
    recipe: Settings, origin: StartingModel, model: Any, tokenizer: Any, precision: str, rows: Path
) -> SavedModel:
    """Describes a model in training as it will be saved. `rows` is the folder of its prepared rows."""
    adapter, prompting = None, Prompting.of(recipe, rows)
    if isinstance(model, PeftModel):
        config = model.peft_config["default"].to_dict()
        stops, is_packed = _stops_beyond_base(origin, model), any(map(is_quantised, model.modules()))
        adapter = Adapter(config, origin.config.to_dict(), stops, is_packed)
    parsers = parser_options(tokenizer, prompting.template_arguments)
    chat = bool(tokenizer.chat_template)
    return SavedModel(recipe, precision, origin.hub_id, adapter, prompting, chat, origin.vision, parsers)


def _stops_beyond_base(origin: StartingModel, model: Any) -> list[int]:
    """Returns all of the model's stop tokens if its base lacks one of them, and else none."""
    if not model.can_generate():
        return []
    stops: list[int] = model.generation_config.eos_token_id
    return [] if set(stops) <= set(base_stops(origin)) else stops


def base_stops(origin: StartingModel) -> list[int]:
    """Returns the tokens at which the base model stops by itself."""
    if file := file_of(origin.base, "generation_config.json"):
        own = (read_json(file) or {}).get("eos_token_id")
    else:
        own = getattr(origin.config.get_text_config(), "eos_token_id", None)
    return own if isinstance(own, list) else [] if own is None else [own]


def set_up_generation(model: Any, tokenizer: Any) -> None:
    """Makes generation stop where the trained answers do. A reward model learns where a row ends instead."""
    if not model.can_generate():
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return
    stops = generation_stops(tokenizer, model.generation_config.eos_token_id)
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # such as a temperature without sampling: it loads, but would be refused when saved
        model.generation_config = GenerationConfig(bos_token_id=tokenizer.bos_token_id)
    model.generation_config.eos_token_id = stops
