"""Defines what a run chooses at its first start, and keeps at every later one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from trainer.spec import Recipe
from trainer.train.format_1 import migrate

_ABSENT_IF_UNSET = "format_1", "rows_changed_after_step", "weights", "inputs"


@dataclass
class RunChoices:
    """A run's settings and fingerprints as of its first start, which its stored rows and run.json hold."""

    run: str | None = None
    recipe: Recipe | None = None
    """With `chosen` filled in. None until the rows have been read."""
    chosen: dict[str, float] = field(default_factory=dict)
    """The keys of `train` that were left to us."""
    chooses: bool = False
    """Whether some held-out rows choose a step or a run, and so are kept out of the reported figures."""
    steps: int | None = None
    warmup_offset: int = 0  # This default and the next are those of format 1.
    loading: int = 1
    """The version of the rules for loading the model."""
    model_revision: str | None = None
    data_fingerprint: str | None = None
    format_1: dict[str, Any] | None = None
    """Of a migrated run: what `format_1.rows` needs to make its rows again."""
    rows_changed_after_step: int | None = None
    weights: dict[str, str] | None = None
    inputs: dict[str, dict[str, str]] | None = None
    """Like `weights`, fingerprints: of the files in buckets and on the hub."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Reads them from a run.json of any format, or from the marker of the stored rows."""
        stored = migrate(stored)
        known = {key.name: stored[key.name] for key in fields(cls) if key.name in stored}
        if "recipe" in known:
            known["recipe"] = Recipe.model_validate(known["recipe"])
        return cls(**known)

    def to_json(self) -> dict[str, Any]:
        values = vars(self) | {"recipe": self.recipe and self.recipe.model_dump(mode="json")}
        return {key: each for key, each in values.items() if each is not None or key not in _ABSENT_IF_UNSET}

    def are_of(self, stated: Recipe, run: str | None) -> bool:
        """Tells whether this run made them. Under one id paths may differ, since files count by content."""
        if run and self.run == run:
            return True
        omitted = {key: value for key, value in self.chosen.items() if getattr(stated.train, key) is None}
        return (
            self.recipe is not None and stated.with_train(omitted).result_keys() == self.recipe.result_keys()
        )
