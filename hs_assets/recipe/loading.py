"""Read a recipe's file, and turn any mistake in it into a message that names the key and the fix."""

import os
import re
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError

from hs_assets.recipe.safe_yaml import parse_yaml
from hs_assets.recipe.settings import Recipe, Settings
from hs_assets.recipe.unused_keys import unused_keys
from hs_assets.utils.errors import UserError, has_secret, suggestion

MAX_RECIPE_BYTES = 1 << 20
# Mistakes that come from pasting, and that are hard to see.
PASTING_HINTS = {
    rb"^```": "Remove the lines of the Markdown fence.",
    rb"^ *\t": "Indent with spaces, not tabs.",
    rb"(^ *|:)\xc2\xa0": "It holds no-break spaces, as text from a web page does. Replace them with plain ones.",
}


def recipes_folder() -> Path:
    """Return the folder whose recipes Dagster loads."""
    return Path(os.environ.get("HS_ASSETS_RECIPES") or "recipes")


def load_recipe(file: str | Path) -> Recipe:
    """Return the recipe in a file, or raise UserError. It reads nothing but the file itself."""
    document = _read_document(file)
    try:
        settings = Settings.model_validate({key: value for key, value in document.items() if value is not None})
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the better message.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(f"{file}: {_explain(dict(problem))}") from None
    for label, dataset in settings.datasets.items():
        if dataset.synthesize and not settings.answers.regenerate:
            raise UserError(f"{file}: 'datasets.{label}.synthesize' needs `answers: {{regenerate: true}}`. Add it.")
    if unused := list(unused_keys(settings, document)):
        sentences = [f"'{key}' has no effect {reason}." for key, reason in unused]
        raise UserError(f"{file}: {' '.join(sentences)} Remove {'the key' if len(unused) == 1 else 'these keys'}.")
    return Recipe(file=Path(os.path.abspath(file)), **dict(settings))


def _read_document(file: str | Path) -> dict[str, Any]:
    try:
        with open(file, "rb") as stream:
            text = stream.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the recipe {file}: {error.strerror}. Give the path of a YAML file.") from None
    if len(text) > MAX_RECIPE_BYTES:
        raise UserError(f"{file} is over 1 MiB, too large for a recipe. Is it a data file?")
    try:
        document = parse_yaml(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{file}{line} is not valid YAML: {error.problem}. {_hint(file, text)}".strip()) from None
    except yaml.YAMLError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(document, dict):
        raise UserError(f"{file} is not a recipe: it needs the keys 'target' and 'datasets'.")
    return document


def _hint(file: str | Path, text: bytes) -> str:
    """Return the likely fix for a file that is not valid YAML, or nothing if there is no good guess."""
    if Path(file).suffix.lower() not in (".yaml", ".yml"):
        return "Is it a recipe? `hs-assets init` writes one."
    return next((hint for pattern, hint in PASTING_HINTS.items() if re.search(pattern, text, re.MULTILINE)), "")


def _explain(problem: dict[str, Any]) -> str:
    """Return a message for one of pydantic's validation errors."""
    *parents, key = map(str, problem["loc"])
    place = ".".join([*parents, key])
    given = problem["input"]
    reason = problem["msg"].removeprefix("Value error, ")
    match problem["type"]:
        case "extra_forbidden" if ":" in key:  # what follows is a value, which may be a secret
            return f"put a space after '{place.partition(':')[0]}:'."
        case "extra_forbidden":
            return f"unknown key '{place}'. {_suggest_key(key, parents)}"
        case "dict_type" | "model_type" if place == "datasets" or (parents == ["datasets"] and key == "path"):
            return "each dataset needs a name of your choice, as in `datasets: {main: {path: chats.jsonl}}`."
        case "value_error" if given and isinstance(given, dict):  # a rule that involves several keys
            return f"in '{place}', {reason}."
        case "missing":
            return f"the key '{place}' is missing. Add it."
        case "model_type":
            return f"'{place}' must hold keys, such as {{{_keys_under([*parents, key])[0]}: ...}}."
        case _:
            # A URL may hold a password, and vLLM's arguments a token. So may a section that holds either.
            is_secret_key = any(word in place for word in ("url", "webhook", "engine_args", "redact"))
            may_be_secret = is_secret_key or has_secret(str(given)) or "{" in str(given)
            shown = "that" if may_be_secret else f"{given!r:.60}"
            return f"'{place}' cannot be {shown}. {reason[0].upper()}{reason[1:]}."


def _suggest_key(key: str, parents: list[str]) -> str:
    """Return a hint for an unknown key.

    A key of its own section that ends in the same word comes first, as `sliding_window` does for `window`.
    """
    known = _keys_under(parents)
    if longer := [f"'{name}'" for name in known if name.endswith(f"_{key}")]:
        return f"Did you mean {' or '.join(longer)}?"
    return _suggest_section(key) or suggestion(key, known)


def _suggest_section(key: str) -> str:
    """Return a question that names the sections which do have this key, or nothing if none has it."""
    paths = (["datasets", "NAME"] if name == "datasets" else [name] for name in Settings.model_fields)
    places = [f"'{'.'.join([*path, key])}'" for path in paths if key in _keys_under(path)]
    return f"Did you mean {' or '.join(places)}?" if places else ""


def _keys_under(path: list[str]) -> list[str]:
    """Return the keys that a recipe may have under a path such as ["datasets", "NAME"]."""
    section: Any = Settings
    for key in path:
        section = get_args(section)[1] if get_origin(section) is dict else section.model_fields[key].annotation
        if type(None) in get_args(section):  # an optional section
            section = get_args(section)[0]
    return list(getattr(section, "model_fields", ()))
