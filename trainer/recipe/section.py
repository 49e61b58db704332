"""The base of every block of settings."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Frozen, with unknown keys and non-finite numbers refused. A field's docstring documents its key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
