"""Rewrite the tables of docs/recipes.md from the recipe's schema: `.venv/bin/python scripts/recipes_page.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hs_assets.recipe.settings import Settings

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
MARK = "<!-- scripts/recipes_page.py writes the rest from the docstrings in hs_assets/recipe/. -->\n"
NOTES = {
    "target": "See [Targets](targets.md) and [Masks](masks.md).",
    "datasets": "`NAME` is a label of your choice. See [Data](data.md).",
    "answers": "See [Answers](answers.md).",
    "tokens": "See [Masks](masks.md).",
    "states": "See [Engines](engines.md) and [Storage](storage.md). The default of `layers` follows `draft.type`.",
    "draft": "See [Methods](methods.md) and [Training](training.md).",
    "evaluation": "See [Evaluation](evaluation.md). Where two defaults are given, they are for a CPU and for an\n"
    "accelerator. The default of `engine_args` is that of `states`.",
    "metrics": "See [Scale](scale.md#metrics).",
    "refresh": "See [Release](release.md#refresh).",
    "release": "See [Release](release.md#the-gate).",
    "cluster": 'See [Automation](automation.md#pods). A key marked "by stage" takes a mapping from stages to values,\n'
    "or one value for the five GPU stages: `answers`, `states`, `draft`, `evaluation` and `release`. The others are\n"
    "`source`, `conversations` and `tokens`.",
    "automation": "See [Automation](automation.md).",
}
SCHEMA = Settings.model_json_schema()


def page() -> str:
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for name, section in SCHEMA["properties"].items():
        note = f"{NOTES[name]}\n\n" if name in NOTES else ""
        text += f"\n## {name}\n\n{note}| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows(name, section))
    return text


def rows(name: str, key: dict[str, Any]) -> Iterator[str]:
    if "description" in key:
        meaning, _, default = " ".join(key["description"].split()).removesuffix(".").partition(". Default: ")
        yield f"| `{name}` | {default or written(key)} | {meaning} |\n"
    elif "$ref" in key:
        for own, value in SCHEMA["$defs"][key["$ref"].rpartition("/")[2]]["properties"].items():
            yield from rows(f"{name}.{own}", value)
    elif "$ref" in key.get("additionalProperties", {}):
        yield from rows(f"{name}.NAME", key["additionalProperties"])
    else:
        raise ValueError(f"The key {name} needs a docstring.")


def written(key: dict[str, Any]) -> str:
    if "default" not in key:
        return "required"
    value = key["default"]
    return "none" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page())
