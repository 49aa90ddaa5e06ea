"""Reads from a target's config files whether it ships Python code, and whether transformers needs that code."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hs_assets.utils.errors import UserError

FindFile = Callable[[str], Path | None]  # gives one of the target's files by its name


def needs_remote_code(auto_class: Any, file: FindFile) -> bool:
    """Return whether the target ships its own class for this auto class, and transformers has none for it."""
    import transformers

    config = _read_config(file, "config.json")
    model_type = str(config.get("model_type"))
    if auto_class is transformers.AutoTokenizer:
        return _needs_remote_tokenizer(model_type, _read_config(file, "tokenizer_config.json"))
    if not _ships_class(config, auto_class.__name__):
        return False
    if model_type not in transformers.CONFIG_MAPPING:
        return True
    built_in_models = {
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    }
    return auto_class in built_in_models and transformers.CONFIG_MAPPING[model_type] not in built_in_models[auto_class]


def other_code_repository(file: FindFile) -> str | None:
    """Return another repository whose code an `auto_map` names, as in `owner/name--module.Class`."""
    for name in ("config.json", "tokenizer_config.json"):
        auto_map = _read_config(file, name).get("auto_map")
        if found := re.search(r'"([^"]+?)--', json.dumps(auto_map)):
            return found[1]
    return None


def _needs_remote_tokenizer(model_type: str, tokenizer_config: dict[str, Any]) -> bool:
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    in_old_form = isinstance(tokenizer_config.get("auto_map"), list)  # which lists only the tokenizer's classes
    if not (in_old_form or _ships_class(tokenizer_config, "AutoTokenizer")) or model_type in TOKENIZER_MAPPING_NAMES:
        return False
    name = str(tokenizer_config.get("tokenizer_class")).removesuffix("Fast")
    return not (tokenizer_class_from_name(name) or tokenizer_class_from_name(f"{name}Fast"))


def _ships_class(config: dict[str, Any], auto_class_name: str) -> bool:
    auto_map = config.get("auto_map")
    return isinstance(auto_map, dict) and auto_class_name in auto_map


def _read_config(file: FindFile, name: str) -> dict[str, Any]:
    """Return a JSON file's keys, or none if it is missing or damaged, which transformers reports as it loads."""
    try:
        path = file(name)
        content = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError, UserError):
        return {}
    return content if isinstance(content, dict) else {}
