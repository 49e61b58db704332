"""Gathers what someone else's program must know of a result, to give the answers that were scored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.runs.folder import FACTS, QUESTIONS, read_json
from trainer.spec import Settings

# Not chat_template.json, which would win over the template that was trained.
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, with the base model that it is for."""

    config: Mapping[str, Any]
    """Its adapter_config.json."""
    base_config: Mapping[str, Any] = field(default_factory=dict)
    """The base model's config.json; empty if the base wasn't opened."""
    stops: Sequence[int] = ()
    """The tokens that end an answer, if the base model wouldn't stop at all of them by itself."""
    has_four_bit_experts: bool = False
    """Whether it was trained on fused experts that QLoRA had quantised, which transformers leaves alone."""

    @property
    def has_token_rows(self) -> bool:
        """Whether it may hold rows of the embeddings that the base lacks."""
        return bool(self.config.get("trainable_token_indices") or self.config.get("modules_to_save"))


@dataclass(frozen=True)
class Prompting:
    """The way in which a run's model was prompted: the template's arguments, images and tools."""

    template_arguments: Mapping[str, Any]
    """Those that all of its questions share."""
    images: bool = False
    tools: bool = False

    @classmethod
    def of(cls, recipe: Settings, rows: Path) -> "Prompting":
        """`rows` is the folder of the run's prepared rows, which a script's run doesn't have."""
        file = rows / QUESTIONS
        questions = json.loads(file.read_bytes()) if file.is_file() else []
        first, *others = [question.get("options", {}) for question in questions] or [{}]
        shared = {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
        stated: Any = recipe.trl.get("chat_template_kwargs") or {}
        images = bool((read_json(rows / FACTS) or {}).get("images"))
        return cls(stated | shared, images, any(question.get("tools") for question in questions))


@dataclass(frozen=True)
class SavedModel:
    """A result in a folder, as its card describes it."""

    recipe: Settings
    precision: str
    hub_id: str | None
    """Of the base model."""
    adapter: Adapter | None
    """None for a whole model."""
    prompting: Prompting
    chat: bool
    """Whether it has a chat template."""
    vision: bool
    """Whether it has a vision tower."""
    parsers: Sequence[str] = ()
    """vLLM's options that tell its reasoning and its tool calls from its text."""
