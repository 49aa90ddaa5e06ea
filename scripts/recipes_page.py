"""Rewrite the tables of docs/recipes.md from the recipe's schema: `.venv/bin/python scripts/recipes_page.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hs_assets.recipe.settings import Settings

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
MARKER = "<!-- scripts/recipes_page.py writes the rest from the docstrings in hs_assets/recipe/. -->\n"
SECTION_NOTES = {
    "target": "See [Targets and capture](targets.md) and [Loss masks](answers.md#loss-masks).",
    "datasets": "`NAME` is a label that you choose. See [Data](data.md).",
    "answers": "See [Regeneration](answers.md#regeneration).",
    "tokens": "See [Loss masks](answers.md#loss-masks).",
    "states": "See [Targets and capture](targets.md) and [the codecs](storage.md#states). The default of `layers`\n"
    "depends on `draft.type`.",
    "draft": "See [Draft methods](methods.md) and [Training](training.md).",
    "evaluation": "See [Evaluation and serving](evaluation.md).",
    "metrics": "See [Metrics](training.md#metrics).",
    "refresh": "See [Refresh](release.md#refresh).",
    "release": "See [the release gate](release.md#the-gate).",
    "monitor": "See [Monitoring](monitoring.md).",
    "cluster": 'See [Kubernetes](cluster.md#gpus-memory-and-placement). A key marked "By stage" takes a mapping from\n'
    "stage to value. It also takes a single value, which applies to the five GPU stages: `answers`, `states`,\n"
    "`draft`, `evaluation` and `release`. The other stages are `source`, `conversations` and `tokens`.",
    "automation": "See [Dagster and automation](automation.md).",
}
SCHEMA = Settings.model_json_schema()


def page() -> str:
    """Return the page's hand-written start, followed by a table of keys for each section of a recipe."""
    text = PAGE.read_text().partition(MARKER)[0] + MARKER
    for name, section in SCHEMA["properties"].items():
        text += f"\n## {name}\n\n"
        if name in SECTION_NOTES:
            text += f"{SECTION_NOTES[name]}\n\n"
        text += "| Key | Default | Meaning |\n|---|---|---|\n"
        text += "".join(table_rows(name, section))
    return text


def table_rows(name: str, schema: dict[str, Any]) -> Iterator[str]:
    """Yield the table row for a key, or the rows for all the keys nested under it.

    A docstring that ends with ". Default: ..." describes its default in words, in place of the schema's value.
    """
    if "description" in schema:
        description = " ".join(schema["description"].split()).removesuffix(".")
        meaning, _, default = description.partition(". Default: ")
        yield f"| `{name}` | {default or format_default(schema)} | {meaning} |\n"
    elif "$ref" in schema:
        model_name = schema["$ref"].rpartition("/")[2]
        for key, nested in SCHEMA["$defs"][model_name]["properties"].items():
            yield from table_rows(f"{name}.{key}", nested)
    elif "$ref" in schema.get("additionalProperties", {}):
        yield from table_rows(f"{name}.NAME", schema["additionalProperties"])
    else:
        raise ValueError(f"The key {name} needs a docstring.")


def format_default(schema: dict[str, Any]) -> str:
    """Return a key's default value as Markdown."""
    if "default" not in schema:
        return "required"
    value = schema["default"]
    if value in (None, [], {}):
        return "none"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page())
