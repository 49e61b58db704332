"""Generates the JSON Schemas of the two files, for editors."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from stacks.config.environment import Environment
from stacks.config.experiment import Experiment

FILES: dict[str, type[BaseModel]] = {"environment": Environment, "experiment": Experiment}


class _AsWritten(GenerateJsonSchema):
    """A generator of JSON Schemas that widens them to what the loader takes, where the type says less."""

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        """Lets free text look like a number or a boolean."""
        found = super().str_schema(schema)
        return {"type": ["string", "number", "boolean"]} if found == {"type": "string"} else found

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """Lets one item stand for a list."""
        found = super().function_before_schema(schema)
        return {"anyOf": [found["items"], found]} if found.get("type") == "array" else found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schemas() -> dict[str, dict[str, Any]]:
    return {name: section.model_json_schema(schema_generator=_AsWritten) for name, section in FILES.items()}
