"""Keeps credentials out of what is shown or stored."""

import os
import re
from typing import Any

HIDDEN = "***"
SHORTEST = 8  # a shorter value could be any word of a message
NAME = re.compile(
    r"(^|[_-])(token|secrets?|passw(or)?d|credentials?|authorization|key|key_id)$|(api_?key|password)$", re.IGNORECASE
)
IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])([\w.-]+=)[^&\s'\"]+")

_in_recipes: set[str] = set()


def register_secrets(arguments: Any, secret: bool = False) -> None:
    """Let `hide` know the values in a recipe's `engine_args` that are named like credentials."""
    if isinstance(arguments, dict):
        for name, value in arguments.items():
            register_secrets(value, secret or bool(NAME.search(name)))
    elif isinstance(arguments, list):
        for value in arguments:
            register_secrets(value, secret)
    elif secret and isinstance(arguments, str):
        _in_recipes.add(arguments)


def redact(text: str) -> str:
    """Without the credentials of the environment, of loaded recipes and of URLs."""
    values = _in_recipes | {value for name, value in os.environ.items() if NAME.search(name)}
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN) if len(value) >= SHORTEST else text
    return re.sub(r"://\S+", lambda url: IN_URL.sub(lambda part: (part[1] or "") + HIDDEN, url[0]), text)


def without_secrets(arguments: Any) -> Any:
    """Arguments without those that are named like credentials."""
    if isinstance(arguments, dict):
        return {name: without_secrets(value) for name, value in arguments.items() if not NAME.search(name)}
    if isinstance(arguments, list):
        return list(map(without_secrets, arguments))
    return redact(arguments) if isinstance(arguments, str) and "://" in arguments else arguments
