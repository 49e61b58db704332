"""The `data` block of an experiment."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from trainer.recipe.section import Section

NAMED_TEMPLATES = ("chatml", "none", "plain")

Text = Annotated[str, Field(min_length=1)]
Locations = Annotated[
    tuple[Text, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class Columns(Section):
    """Which column holds each part of a row. Parts left out are found by their usual names."""

    prompt: Text | None = None
    input: Text | None = None
    """Added to the prompt after a blank line."""
    completion: Text | None = None
    system: Text | None = None
    history: Text | None = None
    """Earlier turns, as [question, answer] pairs."""
    messages: Text | None = None
    tools: Text | None = None
    text: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if self.text and len(self.model_dump(exclude_none=True)) > 1:
            raise ValueError("text is a whole row; remove it or the other columns")
        if self.messages and (self.prompt or self.input):
            raise ValueError("messages holds the prompt already; remove it, or prompt and input")
        return self


class Data(Section):
    train: Annotated[Locations, Field(min_length=1)]
    """A file or folder (relative to the workspace), gs://, nfs://, hf://org/name, or a list of them."""
    eval: Locations = ()
    """Rows to evaluate on, in the same forms."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the training rows to hold out for evaluation instead."""
    columns: Columns = Columns()
    """Only where the shape isn't a common one."""
    max_rows: PositiveInt | None = None
    """Read only the first rows of `train`, over all its files."""
    chat_template: Text | None = None
    """A Jinja file, Jinja text, `chatml`, `plain` or `none`. Omitted: the model's own."""

    @model_validator(mode="after")
    def _one_source_of_evaluation(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("set either eval or eval_fraction, not both")
        return self

    @property
    def chat_template_file(self) -> str | None:
        template = self.chat_template
        if not template or template in NAMED_TEMPLATES or "{{" in template or "{%" in template:
            return None
        return template

    def locations(self) -> Iterator[tuple[str, str]]:
        """Each key that names a file or folder, with the location."""
        yield from (("train", location) for location in self.train)
        yield from (("eval", location) for location in self.eval)
        if self.chat_template_file:
            yield "chat_template", self.chat_template_file
