"""The commands that serve a draft in vLLM and in SGLang."""

import json
import shlex
from typing import Any

from hs_assets.drafts.sglang import sglang_length_options, sglang_memory_options, sglang_problem, sglang_window_options
from hs_assets.engines.vllm.support import listed_support
from hs_assets.recipe import Recipe
from hs_assets.recipe.methods import METHODS, served_method
from hs_assets.target.pin import Target
from hs_assets.target.serving import adapter_problem, sglang_adapter_options, vllm_adapter_options
from hs_assets.utils.errors import UserError
from hs_assets.utils.secrets import without_secrets

NO_LINES: dict[str, str | None] = dict.fromkeys(("command", "vllm_problem", "sglang_command", "sglang_problem"))


def serving_lines(
    recipe: Recipe,
    target: Target,
    method: str,
    folder: str,
    length: int,
    overrides: dict[str, Any] | None,
    served_from: str | None = None,
    vllm_options: dict[str, Any] | None = None,
) -> dict[str, str | None]:
    """Return vLLM's `command` or the `vllm_problem` that rules it out, and `sglang_command` or `sglang_problem`.

    The commands leave out the recipe's credentials, which a server takes from its environment. They name the draft
    as `served_from`, such as a copy on the hub, if that is given. `vllm_options` go into vLLM's
    `speculative_config`, and may replace the draft `length` there. For a `folder` in a bucket, they first copy the
    released draft.
    """
    draft = served_from or folder
    download = ""
    if "://" in draft:  # neither server reads a draft from a bucket
        draft = f"./drafts/{recipe.name}"
        download = f"{shlex.join(['hs-assets', 'release', recipe.name, '--out', draft])} && "
    lines = dict(NO_LINES)
    if problem := adapter_problem(target) or _vllm_problem(recipe, target, method):
        lines["vllm_problem"] = f"This draft has no line for vLLM, because {problem}."
    else:
        speculation = {"method": served_method(method), "model": draft, "num_speculative_tokens": length}
        lines["command"] = download + _vllm_line(recipe, target, speculation | (vllm_options or {}), overrides)
    if adapter_problem(target):
        lines["sglang_problem"] = "This draft has no line for SGLang either."
    elif problem := sglang_problem(method, folder, target) or _template_problem(recipe):
        lines["sglang_problem"] = f"This draft has no line for SGLang. {problem}"
    else:
        options = sglang_length_options(method, length) | sglang_window_options(method, folder)
        lines["sglang_command"] = download + _sglang_line(recipe, target, method, draft, options)
    return lines


def serving_arguments(recipe: Recipe, overrides: dict[str, Any] | None) -> tuple[dict[str, Any], str]:
    """Return the recipe's arguments for vLLM, with the draft's overrides of the target's config, and their key."""
    arguments, key = recipe.engine_args("evaluation")
    return _merged(arguments, {"hf_overrides": overrides} if overrides else {}), key


def _vllm_problem(recipe: Recipe, target: Target, method: str) -> str | None:
    """Return why vLLM cannot serve the draft. Unless the recipe turns serving off, its run has already asked."""
    needs_aux_states = method not in METHODS or METHODS[method].reads_aux_states
    if not needs_aux_states or recipe.evaluation.serve is not False:
        return None
    try:
        return listed_support(target, recipe.engine_args("evaluation")[0]).cannot_give_states
    except UserError:  # the target's config is not on this machine, and cannot be downloaded
        return None


def _vllm_line(recipe: Recipe, target: Target, speculation: dict[str, Any], overrides: dict[str, Any] | None) -> str:
    options = {
        **_target_options(recipe, target),
        **vllm_adapter_options(target),
        **without_secrets(serving_arguments(recipe, overrides)[0]),
        "speculative_config": speculation,
    }
    return _command(["vllm", "serve", (target.base or target).model], options)


def _sglang_line(recipe: Recipe, target: Target, method: str, folder: str, drafting: dict[str, int]) -> str:
    """Return SGLang's command. Of the recipe's arguments for vLLM, it takes over only the number of GPUs."""
    options = {
        "model_path": (target.base or target).model,
        **_target_options(recipe, target),
        **sglang_adapter_options(target),
        "tp_size": recipe.engine_args("evaluation")[0].get("tensor_parallel_size"),
        **sglang_memory_options(method, target),
        "speculative_algorithm": served_method(method).upper(),
        "speculative_draft_model_path": folder,
        **drafting,
    }
    return _command(["sglang", "serve"], options)


def _template_problem(recipe: Recipe) -> str | None:
    template = recipe.target.chat_template
    if template and not template.endswith(".jinja"):
        return "SGLang reads a chat template as JSON unless its name ends in .jinja. Rename target.chat_template."
    return None


def _target_options(recipe: Recipe, target: Target) -> dict[str, Any]:
    """Return the options that both servers spell alike."""
    settings = recipe.target
    return {
        "host": "127.0.0.1",
        "revision": (target.base or target).pin.commit,
        "dtype": None if settings.dtype == "auto" else settings.dtype,
        "trust_remote_code": settings.trust_remote_code or None,
        "chat_template": settings.chat_template and recipe.locate(settings.chat_template),
        "default_chat_template_kwargs": settings.template_options or None,
    }


def _command(program: list[str], options: dict[str, Any]) -> str:
    """Return a shell command with a flag for each option that is not None."""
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
    """Return the two merged, through nested dictionaries. `over` wins."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}
