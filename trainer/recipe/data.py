"""The `data` block of an experiment."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from trainer.recipe.section import Section

Locations = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Data(Section):
    train: Annotated[Locations, Field(min_length=1)]
    """A file or folder (relative to the workspace), gs://, nfs://, hf://org/name, or a list of them."""
    eval: Locations = ()
    """Rows to evaluate on, in the same forms."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the training rows to hold out for evaluation instead."""

    @model_validator(mode="after")
    def _one_source_of_evaluation(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("set either eval or eval_fraction, not both")
        return self

    def locations(self) -> Iterator[tuple[str, str]]:
        """Each key that names a file or folder, with the location."""
        yield from (("train", location) for location in self.train)
        yield from (("eval", location) for location in self.eval)
