"""A recipe's file, read and checked."""

import os
import re
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError

from hs_assets.recipe.safe_yaml import parse_yaml
from hs_assets.recipe.settings import Recipe, Settings
from hs_assets.utils.errors import UserError, has_secret, suggestion

MAX_RECIPE_BYTES = 1 << 20
PASTED = {
    rb"^```": "Remove the lines of the Markdown fence.",
    rb"^ *\t": "Indent with spaces, not tabs.",
    rb"(^ *|:)\xc2\xa0": "It holds no-break spaces, as text from a web page does. Replace them with plain ones.",
}


def recipes_folder() -> Path:
    return Path(os.environ.get("HS_ASSETS_RECIPES") or "recipes")


def load_recipe(file: str | Path) -> Recipe:
    """Read and check a recipe. Looks at nothing but the file itself."""
    try:
        with open(file, "rb") as stream:
            text = stream.read(MAX_RECIPE_BYTES + 1)
        if len(text) > MAX_RECIPE_BYTES:
            raise UserError(f"{file} is over 1 MiB, too large for a recipe. Is it a data file?")
        document = parse_yaml(text)
    except OSError as error:
        raise UserError(f"Cannot read the recipe {file}: {error.strerror}. Give the path of a YAML file.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{file}{line} is not valid YAML: {error.problem}. {_hint(file, text)}".strip()) from None
    except yaml.YAMLError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(document, dict):
        raise UserError(f"{file} is not a recipe: it needs the keys 'target' and 'datasets'.")
    try:
        settings = Settings.model_validate({key: value for key, value in document.items() if value is not None})
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the better message.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(f"{file}: {_explain(dict(problem))}") from None
    return Recipe(file=Path(os.path.abspath(file)), **dict(settings))


def _hint(file: str | Path, text: bytes) -> str:
    """Return the likely fix for a file that is not valid YAML, where its cause is hard to see."""
    if Path(file).suffix.lower() not in (".yaml", ".yml"):
        return "Is it a recipe? `hs-assets init` writes one."
    return next((hint for pattern, hint in PASTED.items() if re.search(pattern, text, re.MULTILINE)), "")


def _explain(problem: dict[str, Any]) -> str:
    *parents, key = map(str, problem["loc"])
    place = ".".join([*parents, key])
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key '{place}'. {_where_else(key) or suggestion(key, _keys_under(parents))}"
        case "dict_type" | "model_type" if place == "datasets" or (parents == ["datasets"] and key == "path"):
            return "each dataset needs a name of your choice, as in `datasets: {main: {path: chats.jsonl}}`."
        case "value_error" if problem["input"] and isinstance(problem["input"], dict):  # a rule between keys
            return f"in '{place}', {problem['msg'].removeprefix('Value error, ')}."
        case "missing":
            return f"the key '{place}' is missing. Add it."
        case "model_type":
            return f"'{place}' must hold keys, such as {{{_keys_under([*parents, key])[0]}: ...}}."
        case _:
            given, reason = problem["input"], problem["msg"].removeprefix("Value error, ")
            reason = reason[0].upper() + reason[1:]
            # A URL may hold a password, and vLLM's arguments a token. So may a section that holds either.
            private = key == "url" or "engine_args" in place or has_secret(str(given)) or "{" in str(given)
            return f"'{place}' cannot be {'that' if private else f'{given!r:.60}'}. {reason}."


def _where_else(key: str) -> str:
    """For a key that is known, and stands in the wrong section."""
    paths = (["datasets", "NAME"] if name == "datasets" else [name] for name in Settings.model_fields)
    places = [f"'{'.'.join([*path, key])}'" for path in paths if key in _keys_under(path)]
    return f"Did you mean {' or '.join(places)}?" if places else ""


def _keys_under(path: list[str]) -> list[str]:
    section: Any = Settings
    for key in path:
        section = get_args(section)[1] if get_origin(section) is dict else section.model_fields[key].annotation
        if type(None) in get_args(section):
            section = get_args(section)[0]
    return list(getattr(section, "model_fields", ()))
