"""Finds the model that a run starts from, and an adapter's base, without loading weights."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from peft import LoraConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
)
from transformers.utils.peft_utils import find_adapter_config_file

from trainer.card.saved import PROCESSOR_FILES
from trainer.errors import BadInput, Problem
from trainer.location import BucketPath, Location
from trainer.model.classes import TASK_TYPE, RewardModelLoader, has_head, has_text_class, loader_for
from trainer.model.shards import file_of
from trainer.model.weights import description_beside, require_same_weights
from trainer.runs.folder import Description
from trainer.sizing.lengths import sampled_tokens
from trainer.sources.locations import ModelSource, resolve_model
from trainer.spec import Recipe

# The version of the rules for loading, which a run keeps when it resumes. Version 1 didn't record itself. It
# loaded every model through AutoModelForCausalLM, froze no tower, and left `all-linear` to PEFT.
# Version 2 took a model whose config left out weights of its layers.
# Up to version 3, QLoRA left fused experts in 16 bits, and `all-linear` gave each expert the whole rank.
LOADING = 4


@dataclass(frozen=True)
class StartingModel:
    """The model that a run starts from: where its files are, its config, any adapter, and its class."""

    source: ModelSource  # what `model` names, and where the tokenizer is
    base: ModelSource  # the whole model: the same, unless `source` is an adapter
    config: PreTrainedConfig
    adapter: Any  # the adapter's LoraConfig, or None
    loader: Any = AutoModelForCausalLM  # the auto class of the whole model
    loading: int = LOADING
    quantises_experts: bool = True  # under QLoRA

    @property
    def divides_rank(self) -> bool:
        """Whether a new adapter's rank is shared among the experts of one token."""
        return self.loading > 3

    @property
    def vision(self) -> bool:
        """Whether the model is loaded as a class that takes images."""
        return self.loader not in (AutoModelForCausalLM, RewardModelLoader)

    @property
    def processors(self) -> list[ModelSource]:
        """Where its processor of images may be."""
        return [self.source, self.base] if self.vision else []

    @property
    def sources(self) -> dict[str, ModelSource]:
        """Its weights, by their roles in run.json."""
        return {"model": self.source, "base": self.base}

    @property
    def is_reward_model(self) -> bool:
        """Whether it is loaded as a reward model."""
        return self.loader is RewardModelLoader

    def for_task(self, recipe: Recipe) -> "StartingModel":
        """Returns it with the head that the task trains."""
        name, config = self.source.name, self.config
        if not recipe.task_spec.is_reward_model:
            if not self.is_reward_model:
                return self
            message = f"'{name}' is a reward model, which writes no text; name a language model"
        elif type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            message = f"transformers has no reward model for {config.model_type}; name another family's model"
        elif has_head(config) and config.num_labels != 1:
            message = (
                f"'{name}' has {config.num_labels} labels, and a reward model has one; name its base model"
            )
        else:
            return replace(self, loader=RewardModelLoader)
        raise BadInput(Problem(message, "model"))

    @property
    def hub_id(self) -> str | None:
        return self.base.path if self.base.revision else None

    def name_base_of(self, model: Any) -> None:
        """Records where the adapter's base is, if possible in terms that outlive this pod."""
        if isinstance(model, PeftModel):
            config = model.peft_config["default"]
            downloaded = self.base.name if isinstance(Location.parse(self.base.name), BucketPath) else None
            config.base_model_name_or_path = self.hub_id or downloaded or str(Path(self.base.path).absolute())
            config.revision = self.base.revision


def find_origin(
    model: str,
    trust_remote_code: bool,
    revision: str | None = None,
    base: str | None = None,
    loading: int | None = None,
) -> StartingModel:
    """Resolves `model`. `base` overrides the base model that an adapter names.

    The adapter of one of our runs is refused on any weights but those that it was trained on.
    A run that trains gives its `loading`. Without it, a run's adapter gets its base quantised as it had it.
    """
    source = whole = resolve_model(model, revision)
    adapter, described = None, Description()
    if file := find_adapter_config_file(source.path, revision=source.revision):
        try:
            adapter = LoraConfig.from_pretrained(str(Path(file).parent))
        except (ValueError, TypeError, KeyError) as error:
            message = f"the adapter_config.json of '{model}' can't be read ({error}); save or fetch it again"
            raise BadInput(Problem(message, "model")) from None
        if not isinstance(adapter, LoraConfig):
            raise BadInput(Problem(f"'{model}' is an adapter, but not a LoRA; name a whole model", "model"))
        whole = resolve_model(base) if base else _base_of(adapter)
        require_same_weights(described := description_beside(source), "base", whole)
    quantises_experts = (loading or (described.get("loading", 1) if described else LOADING)) > 3
    loading = loading or LOADING
    try:
        config = AutoConfig.from_pretrained(
            whole.path, revision=whole.revision, trust_remote_code=trust_remote_code
        )
    except ValueError as error:
        remote = "trust_remote_code" in str(error)
        reason = "it runs code of its own; read it, then set trust_remote_code: true" if remote else error
        raise BadInput(Problem(f"can't load '{whole.name}': {reason}".splitlines()[0], "model")) from None
    remote = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    loader = AutoModelForCausalLM if remote or loading == 1 else loader_for(config)
    if loader is AutoModelForCausalLM and not (has_text_class(config) or remote):
        raise BadInput(
            Problem(f"'{whole.name}' is a {config.model_type}, not a causal language model", "model")
        )
    if adapter and loader is not AutoModelForCausalLM and has_text_class(config) and _is_for_text(source):
        loader = AutoModelForCausalLM
    if loading > 1 and (has_head(config) or (adapter and adapter.task_type == TASK_TYPE)):
        loader = RewardModelLoader
    return StartingModel(source, whole, config, adapter, loader, loading, quantises_experts)


def find_reward_model(location: str, trust_remote_code: bool) -> StartingModel:
    """Resolves an entry of `rewards`."""
    try:
        origin = find_origin(location, trust_remote_code)
    except BadInput as error:
        raise BadInput(*(replace(problem, key="rewards") for problem in error.problems)) from None
    if not origin.is_reward_model:
        raise BadInput(Problem(f"{location} is no reward model; name a run of task: reward", "rewards"))
    return origin


def _is_for_text(adapter: ModelSource) -> bool:
    """Returns whether the adapter was made on the class that leaves the vision tower out."""
    with suppress(SafetensorError, UnpicklingError, EOFError, OSError, ValueError):  # which loading explains
        keys = load_peft_weights(adapter.path, "cpu", revision=adapter.revision)
        return any(key.startswith("base_model.model.model.layers.") for key in keys)
    return False


def _base_of(adapter: LoraConfig) -> ModelSource:
    try:
        return resolve_model(str(adapter.base_model_name_or_path), adapter.revision)
    except BadInput as error:
        fix = (
            "the adapter's base model isn't where it was; `tunestack merge --base MODEL` takes its new place"
        )
        raise BadInput(*error.problems, Problem(fix, "model")) from None


def learnt_positions(config: PreTrainedConfig) -> int | None:
    """Returns the size of the model's table of positions. Rotary embeddings have none, and go on."""
    text = config.get_text_config()
    return None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)


def require_positions(recipe: Recipe, origin: StartingModel) -> None:
    """Refuses a `train.max_length` that is beyond a model's table of learnt positions."""
    limit, sampled = learnt_positions(origin.config), sampled_tokens(recipe)
    if limit and recipe.train.max_length and recipe.train.max_length + sampled > limit:
        also = " and trl.max_completion_length together" if sampled else ""
        raise BadInput(
            Problem(f"the model has only {limit} positions; lower this{also} to that", "train.max_length")
        )


def copy_processor(origin: StartingModel, folder: Path) -> None:
    for name in PROCESSOR_FILES if origin.vision else ():
        if file := file_of(origin.source, name) or file_of(origin.base, name):
            shutil.copyfile(file, folder / name)
