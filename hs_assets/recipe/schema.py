"""The JSON Schema of a recipe, for editors. It takes the short forms too, so that no valid recipe is underlined."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from hs_assets.recipe.settings import Settings

Schema = dict[str, Any]


def recipe_schema() -> str:
    schema = Settings.model_json_schema(schema_generator=_WithShortForms)
    schema |= {"$schema": _WithShortForms.schema_dialect, "title": "hs-assets recipe"}
    sections = schema["$defs"]
    _also(sections["StateSettings"]["properties"]["layers"], {"type": "string", "pattern": r"^[\d, ]+$"})
    _also(sections["EvaluationSettings"]["properties"]["prompts"], {"type": "string"})
    for name, section in schema["properties"].items():
        if "$ref" in section and name not in schema["required"]:  # a heading with no keys under it
            schema["properties"][name] = {"anyOf": [{"$ref": section["$ref"]}, {"type": "null"}]}
    return json.dumps(schema, indent=2) + "\n"


class _WithShortForms(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        """Such validators take a word in any case, one item for a list, and one value for a mapping by stage."""
        return _widened(super().function_before_schema(schema))

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _widened(schema: Schema) -> Schema:
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(_widened, schema["anyOf"]))}
    if words := schema.get("enum"):
        spellings = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
        return {"anyOf": [schema, {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}]}
    one = schema.get("items") or schema.get("additionalProperties")
    return {"anyOf": [schema, one]} if isinstance(one, dict) else schema


def _also(key: Schema, form: Schema) -> None:
    key["anyOf"].append(form)
