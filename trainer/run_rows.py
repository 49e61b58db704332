"""Prepares a run's rows for its model, knowing what the runs that made the model were trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer import format_1
from trainer.data import Prepared, prepare
from trainer.data.eyes import Eyes
from trainer.data.lineage import FILE, Lineage
from trainer.data.rules import RowRules
from trainer.errors import BadInput
from trainer.recipe import Recipe
from trainer.run_folder import MERGED, MODEL, ROWS, RUN_JSON, read_json
from trainer.sizing.lengths import positions_of
from trainer.sources.locations import ModelSource


@dataclass(frozen=True)
class RunRows:
    """Makes or opens the rows of runs that start from one model."""

    source: ModelSource
    config: Mapping[str, Any]
    """Of the model, or of an adapter's base."""
    processors: Sequence[ModelSource]
    tokenizer: Any
    cache: Path | None = None

    def open(self, folder: Path, recipe: Recipe) -> Prepared | None:
        """Returns None if the recipe scores more rows than the folder has questions for."""
        template = self.tokenizer.chat_template

        def eyes() -> Eyes | None:
            return Eyes.find(self.processors, self.tokenizer, recipe.images.processor, folder)

        if not (data := Prepared.open(folder, recipe, self.tokenizer, eyes)).lacks_questions:
            return data
        self.tokenizer.chat_template = template
        return None

    def prepare(self, recipe: Recipe, choices: Mapping[str, Any]) -> tuple[Prepared, bool]:
        """Reads the data. Also returns whether these are the rows that the run's `choices` record."""
        return self._prepare(RowRules(recipe, self._positions, choices["chooses"], self._inherited), choices)

    def held_out_only(self, recipe: Recipe, finished: Path) -> Prepared:
        """Reads `data.eval` alone, to judge the run in the folder `finished` by."""
        rules = RowRules(recipe, self._positions, earlier=self._lineage(finished, self._inherited))
        return prepare(recipe, self.tokenizer, self.cache, self.processors, rules, keys=["eval"])

    def _prepare(self, rules: RowRules, choices: Mapping[str, Any]) -> tuple[Prepared, bool]:
        template = self.tokenizer.chat_template

        def by(rules: RowRules, cache: Path | None = None) -> Prepared:
            self.tokenizer.chat_template = template  # Rows that use no template take it off.
            return prepare(rules.recipe, self.tokenizer, cache or self.cache, self.processors, rules)

        if format_1.KEY in choices:
            data, same = format_1.rows(rules, choices[format_1.KEY], by)
        else:
            data, same = by(rules), True
        fingerprint = choices.get("data_fingerprint")
        return data, data.fingerprint == fingerprint if fingerprint else same

    @property
    def _positions(self) -> int:
        return positions_of(self.config)

    @cached_property
    def _inherited(self) -> Lineage:
        model = Path(self.source.path).absolute()
        in_a_run = model.name in (MODEL, MERGED) and model.with_name(RUN_JSON).is_file()
        return self._lineage(model.parent, Lineage()) if in_a_run else Lineage()

    def _lineage(self, run: Path, inherited: Lineage) -> Lineage:
        """Of the model that the run in this folder made. If it stored no rows, its data is read again."""
        if (run / ROWS / FILE).is_file():
            return Lineage.load(run / ROWS)
        described, template = read_json(run / RUN_JSON) or {}, self.tokenizer.chat_template
        same = False
        if "data_fingerprint" in described:  # A script's run has none.
            choices = format_1.migrate(described)
            rules = RowRules(
                Recipe.model_validate(choices["recipe"]), self._positions, choices["chooses"], inherited
            )
            with suppress(BadInput):
                data, same = self._prepare(rules, choices)
            self.tokenizer.chat_template = template
        return (
            Lineage.load(data.folder) if same else Lineage(inherited.trained, inherited.chose, complete=False)
        )
