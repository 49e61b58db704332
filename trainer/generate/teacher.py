"""Finds the model that answers, and checks it and its prompts before any weights are loaded."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer.chat.tokenizer import load_tokenizer
from trainer.distributed import ranks
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.model import weights
from trainer.model.origin import StartingModel, find_origin
from trainer.model.plan import choose_precision, weakest_device
from trainer.model.trained import load_to_generate, set_up_generation
from trainer.runs import integrity
from trainer.runs.folder import Description
from trainer.sizing.lengths import positions_of
from trainer.sources import prefetch
from trainer.spec import Recipe
from trainer.spec.families import Family
from trainer.tokenize.prompts import PromptEncoder


@dataclass(frozen=True)
class Teacher:
    """The model of a run of `task: generate`, before its weights are loaded."""

    recipe: Recipe
    origin: StartingModel
    tokenizer: Any
    precision: str

    @classmethod
    def find(cls, recipe: Recipe, earlier: Description) -> Self:
        """`earlier` describes the answers that the run has saved, if any. Every rank must call this."""
        origin = find_origin(recipe.model, recipe.trust_remote_code, earlier.model_revision).for_task(recipe)
        ranks.on_first(lambda: _require_same_inputs(origin, earlier))
        if os.environ.get("LOCAL_RANK", "0") == "0":  # once on each node
            prefetch.start(origin.base)
        family = Family.of(origin.config.model_type)
        precision = choose_precision(
            weakest_device(), recipe.train.precision, earlier.get("precision"), family
        )
        if weights.description_beside(origin.source).recipe.get("method") == "qlora":  # as it was scored
            recipe = recipe.model_copy(update={"method": "qlora"})
        return cls(recipe, origin, load_tokenizer(recipe, origin.source), precision)

    def encoder(self) -> PromptEncoder:
        options, positions = self.recipe.generate.chat_template_kwargs, self.origin.config.to_dict()
        return PromptEncoder(self.tokenizer, "sft", options, positions_of(positions), lambda: None)

    def load(self) -> Answerer:
        model = load_to_generate(self.origin, self.recipe, self.precision).requires_grad_(False)
        set_up_generation(model, self.tokenizer)
        own = AnsweringPlan.of_loaded(model, self.recipe)
        plan = min(ranks.gather(own), key=lambda each: each.size.room)  # All must deal out the same batches.
        answerer = Answerer(model, self.tokenizer, plan)
        answerer.temperature = self.recipe.generate.sampling_temperature
        return answerer


def _require_same_inputs(origin: StartingModel, earlier: Description) -> None:
    """Refuses a parent's model that is damaged, and inputs that the saved answers weren't made from."""
    integrity.require_model_intact(Path(origin.source.path), weights.description_beside(origin.source))
    weights.require_as_begun(earlier, origin.sources, earlier.get("inputs", {}).keys())
