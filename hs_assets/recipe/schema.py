"""The JSON Schema of a recipe, for editors. It accepts the short forms too, so that no valid recipe is flagged."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from hs_assets.recipe.settings import Settings

Schema = dict[str, Any]


def recipe_schema() -> str:
    """Return the schema as JSON text."""
    schema = Settings.model_json_schema(schema_generator=_WithShortForms)
    schema |= {"$schema": _WithShortForms.schema_dialect, "title": "hs-assets recipe"}
    sections = schema["$defs"]
    _allow(sections["StateSettings"]["properties"]["layers"], {"type": "string", "pattern": r"^[\d, ]+$"})
    _allow(sections["EvaluationSettings"]["properties"]["prompts"], {"type": "string"})
    for name, section in schema["properties"].items():
        if "$ref" in section and name not in schema["required"]:  # an optional section may be left empty
            schema["properties"][name] = {"anyOf": [{"$ref": section["$ref"]}, {"type": "null"}]}
    return json.dumps(schema, indent=2) + "\n"


class _WithShortForms(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        """Return the schema of a key whose validator runs before parsing, and so accepts a short form."""
        return _with_short_form(super().function_before_schema(schema))

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _with_short_form(schema: Schema) -> Schema:
    """Return a schema that also accepts a word in any letter case, or one item in place of a list or mapping."""
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(_with_short_form, schema["anyOf"]))}
    if words := schema.get("enum"):
        spellings = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
        return {"anyOf": [schema, {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}]}
    item = schema.get("items") or schema.get("additionalProperties")
    return {"anyOf": [schema, item]} if isinstance(item, dict) else schema


def _allow(key: Schema, form: Schema) -> None:
    key["anyOf"].append(form)
