"""The commands that serve a draft in vLLM and in SGLang. Importing this loads no torch."""

import json
import shlex
from typing import Any

from hs_assets.recipe import Recipe
from hs_assets.recipe.secrets import public
from hs_assets.target.pin import Target

NO_LINES: dict[str, str | None] = {"command": None, "sglang_command": None, "sglang_problem": None}


def serving_lines(
    recipe: Recipe, target: Target, method: str, folder: str, length: int, overrides: dict[str, Any] | None
) -> dict[str, str | None]:
    """Return vLLM's `command`, and `sglang_command` or else the `sglang_problem` that rules it out.

    The commands leave out the recipe's credentials, which a server takes from its environment.
    """
    lines = NO_LINES | {"command": _vllm_line(recipe, target, method, folder, length, overrides)}
    if method != "eagle3":
        return lines | {"sglang_problem": f"SGLang does not load this {method} draft."}
    return lines | {"sglang_command": _sglang_line(recipe, target, folder, length)}


def serving_arguments(recipe: Recipe, overrides: dict[str, Any] | None) -> tuple[dict[str, Any], str]:
    """Return the recipe's arguments for vLLM, with the draft's overrides of the target's config, and their key."""
    arguments, key = recipe.engine_args("evaluation")
    return _merged(arguments, {"hf_overrides": overrides} if overrides else {}), key


def _vllm_line(
    recipe: Recipe, target: Target, method: str, folder: str, length: int, overrides: dict[str, Any] | None
) -> str:
    options = {
        **_target_options(recipe, target),
        "default_chat_template_kwargs": recipe.target.template_options or None,
        **public(serving_arguments(recipe, overrides)[0]),
        "speculative_config": {"method": method, "model": folder, "num_speculative_tokens": length},
    }
    return _command(["vllm", "serve", target.model], options)


def _sglang_line(recipe: Recipe, target: Target, folder: str, length: int) -> str:
    options = {
        "model_path": target.model,
        **_target_options(recipe, target),
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": folder,
        "speculative_num_steps": length,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": length + 1,
    }
    return _command(["python", "-m", "sglang.launch_server"], options)


def _target_options(recipe: Recipe, target: Target) -> dict[str, Any]:
    """Return the options that both servers spell alike."""
    settings = recipe.target
    return {
        "host": "127.0.0.1",
        "revision": target.pin.commit,
        "dtype": None if settings.dtype == "auto" else settings.dtype,
        "trust_remote_code": settings.trust_remote_code or None,
        "chat_template": settings.chat_template and recipe.locate(settings.chat_template),
    }


def _command(program: list[str], options: dict[str, Any]) -> str:
    words = list(program)
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(one if isinstance(one, str) else json.dumps(one) for one in values)]
    return shlex.join(words)


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}
