"""The exceptions that are meant for users."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the mend, and is shown alone."""


class CheckFailed(UserError):
    """A result differs from what it was checked against."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def has_secret(location: str) -> bool:
    """Whether a URL carries a password, or a query such as a signature. Such a URL must never be shown."""
    return bool(re.search(r"://[^/@]*:[^@]*@|://[^?]*\?[^/]*=", location))


def suggestion(wrong: str, known: Iterable[str]) -> str:
    known = list(known)
    nearest = get_close_matches(wrong.lower(), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def hub_problem(error: Exception) -> str:
    """Why the hub did not give a model or a dataset, and the mend. It continues a sentence that names which."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "is gated on the hub. Ask for access on its page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "has no such revision on the hub. Give one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "was not found on the hub. Check its spelling; if it is private, run `hf auth login` or set HF_TOKEN."
    return f"cannot be fetched from the hub ({first_line(error)}). Check the network, or give a local folder."
