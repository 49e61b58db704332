"""Finds how a finished run's model, or any other, is asked and loaded, without loading its weights."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from trainer.card.saved import Prompting
from trainer.chat import ChatTemplate, TemplateRefusal
from trainer.chat.tokenizer import load_tokenizer
from trainer.datasets.prompts import PromptFormat
from trainer.datasets.rows import Row
from trainer.errors import BadInput, Problem
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.inference.scoring.budget import TokenBudget
from trainer.local.conversation import origin_of
from trainer.local.finished import FinishedRun
from trainer.model.origin import StartingModel, find_origin
from trainer.model.trained import load_to_generate, saved_tokenizer, set_up_generation
from trainer.runs import fingerprints
from trainer.runs.folder import ADAPTER_CONFIG, FACTS, QUESTIONS, ROWS, read_json
from trainer.sizing.lengths import positions_of
from trainer.sources.locations import ModelSource
from trainer.spec import Data, Recipe, Settings
from trainer.tokenize.image_encoder import ImageEncoder
from trainer.tokenize.prompts import PromptEncoder

USUAL_COLUMNS = Data(train=("rows",))  # the `data` block of a model that has none


@dataclass(frozen=True)
class PromptedModel:
    """A model that hasn't been loaded, with the way in which rows are put to it."""

    name: str
    origin: StartingModel
    settings: Settings
    precision: str
    tokenizer: Any
    form: PromptFormat
    options: Row
    """The arguments for its chat template."""

    @classmethod
    def of_run(cls, run: FinishedRun, moved: str | None) -> Self:
        """Asks as the run's held-out rows were asked. `moved` is the place of an adapter's base."""
        settings, rows = run.settings, run.folder.path / ROWS
        origin = origin_of(run, str(run.folder.model.absolute()), None, moved)
        tokenizer = _tokenizer(origin, settings)
        data = settings.data if isinstance(settings, Recipe) else USUAL_COLUMNS
        if facts := read_json(rows / FACTS):
            tokenizer.chat_template = facts["chat_template"]
        elif run.description.is_by_trainer:  # The saved template writes it, and might write it twice.
            data = data.model_copy(update={"system": None})
        questions = json.loads((rows / QUESTIONS).read_bytes()) if (rows / QUESTIONS).is_file() else []
        continues = not tokenizer.chat_template or any(isinstance(each["prompt"], str) for each in questions)
        form = PromptFormat(data, settings.task, continues_text=continues)
        options = dict(Prompting.of(settings, rows).template_arguments)
        return cls(run.name, origin, settings, run.description.precision, tokenizer, form, options)

    @classmethod
    def of_model(cls, name: str, moved: str | None) -> Self:
        """Takes a folder or a name on the hub. It answers in bf16, unless its weights are in fp32."""
        settings = Settings()
        origin = find_origin(name, settings.trust_remote_code, base=moved)
        if origin.is_reward_model:
            raise BadInput(f"{name} is a reward model, which writes no text; name a language model")
        if moved and not origin.adapter:
            raise BadInput(
                Problem(f"is for an adapter, and {name} is a whole model; omit it", "--base-model")
            )
        tokenizer = _tokenizer(origin, settings)
        precision = "bf16" if origin.config.dtype in (torch.bfloat16, torch.float16) else "fp32"
        form = PromptFormat(USUAL_COLUMNS, continues_text=not tokenizer.chat_template)
        return cls(name, origin, settings, precision, tokenizer, form, {})

    def asked_with(self, prompt: str | None, system: str | None, ignored: tuple[str, ...]) -> Self:
        """Returns it with another `data.prompt` or `data.system`, and with further `data.ignore_columns`."""
        if system and not self.tokenizer.chat_template:
            message = f"{self.name} has no chat template to place it; put the text in --prompt"
            raise BadInput(Problem(message, "--system"))
        return replace(self, form=replace(self.form, prompt=prompt, system=system, ignored=ignored))

    def encoder(self) -> PromptEncoder:
        def image_encoder() -> ImageEncoder | None:
            options = self.settings.images.processor
            return ImageEncoder.find(self.origin.processors, self.tokenizer, options, Path())

        positions = max(positions_of(self.origin.config.to_dict()), self.settings.train.max_length or 0)
        return PromptEncoder(self.tokenizer, self.settings.task, self.options, positions, image_encoder)

    def budget(self, new_tokens: int | None) -> TokenBudget:
        return TokenBudget.without_references(new_tokens or self.settings.eval.max_new_tokens)

    def fingerprint(self) -> str:
        """Identifies the weights and their configuration, wherever they are."""
        parts = [_identity(source) for source in (self.origin.source, self.origin.base)]
        return hashlib.sha256(json.dumps([parts, self.settings.method]).encode()).hexdigest()

    def load(self) -> Answerer:
        model = load_to_generate(self.origin, self.settings, self.precision).requires_grad_(False)
        set_up_generation(model, self.tokenizer)
        return Answerer(model, self.tokenizer, AnsweringPlan.of_loaded(model, self.settings))


def _tokenizer(origin: StartingModel, settings: Settings) -> Any:
    tokenizer = saved_tokenizer(origin, settings.trust_remote_code)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    try:
        if tokenizer.chat_template:
            ChatTemplate(tokenizer)
    except TemplateRefusal:  # Training's loader mends a template that takes only lists of parts.
        remote = settings.trust_remote_code
        recipe = Recipe(model=origin.base.name, data=USUAL_COLUMNS, method="full", trust_remote_code=remote)
        return load_tokenizer(recipe, origin.base)
    return tokenizer


def _identity(source: ModelSource) -> object:
    if source.revision:
        return source.path, source.revision
    folder = Path(source.path)
    configs = [read_json(folder / name) for name in ("config.json", "generation_config.json", ADAPTER_CONFIG)]
    return fingerprints.of_model(folder), configs
