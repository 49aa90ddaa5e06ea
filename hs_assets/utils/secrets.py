"""Keeps credentials out of what is shown or stored."""

import os
import re
from typing import Any

REDACTED = "***"
MIN_SECRET_LENGTH = 8  # a shorter value could be any word of a message
SECRET_NAME = re.compile(
    r"(^|[_-])(token|secrets?|passw(or)?d|credentials?|authorization|key|key_id)$|(api_?key|password)$", re.IGNORECASE
)
# The user and password of a URL, or the value of a query parameter. The group is the parameter's name.
SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])([\w.-]+=)[^&\s'\"]+")

_recipe_secrets: set[str] = set()


def register_secrets(arguments: Any, is_secret: bool = False) -> None:
    """Make `redact` hide the values in a recipe's `engine_args` whose keys are named like credentials."""
    if isinstance(arguments, dict):
        for name, value in arguments.items():
            register_secrets(value, is_secret or bool(SECRET_NAME.search(name)))
    elif isinstance(arguments, list):
        for value in arguments:
            register_secrets(value, is_secret)
    elif is_secret and isinstance(arguments, str):
        _recipe_secrets.add(arguments)


def redact(text: str) -> str:
    """Return the text with the credentials of the environment, of loaded recipes and of URLs replaced by stars."""
    secrets = _recipe_secrets | {value for name, value in os.environ.items() if SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, REDACTED)
    return re.sub(r"://\S+", _redact_url, text)


def without_secrets(arguments: Any) -> Any:
    """Return nested arguments without the keys that are named like credentials, and with their URLs redacted."""
    if isinstance(arguments, dict):
        return {name: without_secrets(value) for name, value in arguments.items() if not SECRET_NAME.search(name)}
    if isinstance(arguments, list):
        return [without_secrets(value) for value in arguments]
    if isinstance(arguments, str) and "://" in arguments:
        return redact(arguments)
    return arguments


def _redact_url(url: re.Match[str]) -> str:
    return SECRET_IN_URL.sub(lambda secret: (secret[1] or "") + REDACTED, url[0])
