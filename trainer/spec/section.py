"""Defines the base class of every block of settings."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(gt=0, le=10**9)]


class Section(BaseModel):
    """Frozen, with unknown keys and non-finite numbers refused. A field's docstring documents its key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
