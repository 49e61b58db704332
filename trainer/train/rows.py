"""Prepares a run's rows for its model, knowing what the runs that made the model were trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.chat.tokenizer import load_tokenizer
from trainer.errors import BadInput
from trainer.runs.folder import (
    MERGED,
    MODEL,
    MODEL_CARD,
    PROMPTS,
    ROWS,
    RUN_JSON,
    TRAINED_BY_US,
    Description,
    read_json,
)
from trainer.sizing.lengths import positions_of
from trainer.sources.locations import ModelSource
from trainer.spec import Recipe
from trainer.tokenize import TokenizedDataset, prepare
from trainer.tokenize.image_encoder import ImageEncoder
from trainer.tokenize.rules import RowRules
from trainer.tokenize.selection import Lineage
from trainer.train import format_1
from trainer.train.choices import RunChoices


@dataclass(frozen=True)
class RunRows:
    """The source of tokenized rows for runs that start from one model: from their data, or as stored."""

    source: ModelSource
    config: Mapping[str, Any]
    """Of the model, or of an adapter's base."""
    processors: Sequence[ModelSource]
    tokenizer: Any
    cache: Path | None = None

    def open(self, folder: Path, recipe: Recipe) -> TokenizedDataset | None:
        """Returns None if the folder lacks questions or shots that the recipe asks for."""
        template = self.tokenizer.chat_template

        def image_encoder() -> ImageEncoder | None:
            return ImageEncoder.find(self.processors, self.tokenizer, recipe.images.processor, folder)

        if not (data := TokenizedDataset.open(folder, recipe, self.tokenizer, image_encoder)).lacks_questions:
            return data
        self.tokenizer.chat_template = template
        return None

    def prepare(self, recipe: Recipe, choices: RunChoices) -> tuple[TokenizedDataset, bool]:
        """Reads the data. Also returns whether these are the rows that the run's `choices` record."""
        return self._prepare(RowRules(recipe, self._positions, choices.chooses, self.inherited), choices)

    def held_out_only(self, recipe: Recipe, finished: Path) -> TokenizedDataset:
        """Reads `data.eval` alone, to judge the run in the folder `finished` by."""
        rules = RowRules(recipe, self._positions, earlier=self._lineage(finished, self.inherited))
        return prepare(recipe, self.tokenizer, self.cache, self.processors, rules, keys=["eval"])

    def _prepare(self, rules: RowRules, choices: RunChoices) -> tuple[TokenizedDataset, bool]:
        template = self.tokenizer.chat_template

        def by(rules: RowRules, cache: Path | None = None) -> TokenizedDataset:
            self.tokenizer.chat_template = template  # Rows that use no template take it off.
            return prepare(rules.recipe, self.tokenizer, cache or self.cache, self.processors, rules)

        if choices.format_1:
            data, same = format_1.rows(rules, choices.format_1, by)
        else:
            data, same = by(rules), True
        return data, data.fingerprint == choices.data_fingerprint if choices.data_fingerprint else same

    @property
    def _positions(self) -> int:
        return positions_of(self.config)

    @cached_property
    def inherited(self) -> Lineage:
        """That of the model which the runs start from. Of a model that isn't ours, nothing is known."""
        model = Path(self.source.path).absolute()
        if (model / PROMPTS).is_file():
            return Lineage.load(model)
        if model.name in (MODEL, MERGED) and model.with_name(RUN_JSON).is_file():
            return self._lineage(model.parent, Lineage())
        card = model / MODEL_CARD
        return Lineage(complete=not (card.is_file() and TRAINED_BY_US.encode() in card.read_bytes()))

    def _lineage(self, run: Path, inherited: Lineage) -> Lineage:
        """Of the model that the run in this folder made. If it stored no rows, its data is read again."""
        if (run / ROWS / PROMPTS).is_file():
            return Lineage.load(run / ROWS)
        described = Description(read_json(run / RUN_JSON) or {})
        choices = RunChoices.from_json(described if described.is_by_trainer else {})
        if recipe := choices.recipe:  # A script's run has none.
            with suppress(BadInput):
                then = replace(self, tokenizer=load_tokenizer(recipe, self.source))
                rules = RowRules(recipe, self._positions, choices.chooses, inherited)
                data, same = then._prepare(rules, choices)
                return replace(Lineage.load(data.folder), complete=same and inherited.complete)
        return replace(inherited, complete=False)
