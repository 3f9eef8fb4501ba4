"""The base of every config class."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Immutable and strict about unknown keys. The docstring under a field is its documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
