"""The exceptions that are meant for users, and helpers that word their messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix, and is shown with no traceback."""


class CheckFailed(UserError):
    """A result differs from what it was checked against."""


def first_line(error: BaseException) -> str:
    """Return the start of a library's error message, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def has_secret(location: str) -> bool:
    """Return whether a URL carries a password, or a query such as a signature. Such a URL must never be shown."""
    return bool(re.search(r"://[^/@]*:[^@]*@|://[^?]*\?[^/]*=", location))


def suggestion(wrong: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the nearest known name. If none is near, return `otherwise` or list them all."""
    known = list(known)
    if nearest := get_close_matches(wrong.lower(), known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return otherwise or f"Choose from: {', '.join(known)}."


def hub_problem(error: Exception) -> str:
    """Return why the hub did not give a model or a dataset, and the fix. It continues a sentence that names which."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "is gated on the hub. Ask for access on its page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "has no such revision on the hub. Give one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "was not found on the hub. Check its spelling; if it is private, run `hf auth login` or set HF_TOKEN."
    return f"cannot be fetched from the hub ({first_line(error)}). Check the network, or give a local folder."
