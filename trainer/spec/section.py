"""Defines the base class of every block of settings."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(gt=0, le=10**9)]
# One text stands for a list of one.
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Section(BaseModel):
    """A block of settings, frozen, that refuses unknown keys and non-finite numbers.

    A field's docstring documents its key.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
