"""A hub dataset's commit, and why the hub refuses it."""

import re
from urllib.parse import unquote

from hs_assets.utils.errors import UserError, hub_problem

PREFIX = "hf://datasets/"
ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(/.*)?")
COMMIT = re.compile(r"[0-9a-f]{40}")


def at_commit(location: str, revision: str | None) -> str:
    """The same address with today's commit for its revision. A commit needs no request."""
    if not (address := ADDRESS.fullmatch(location.removeprefix(PREFIX))):
        raise UserError(f"{location} names no dataset. Write {PREFIX}OWNER/NAME.")
    repository, written, path = address.groups("")
    if written and revision and unquote(written) != revision:
        raise UserError(f"its path names the revision {written}, and `revision` names {revision}. Remove one.")
    commit = revision or unquote(written)
    if not COMMIT.fullmatch(commit):
        from huggingface_hub import HfApi

        try:
            commit = str(HfApi().dataset_info(repository, revision=commit or None, timeout=30).sha)
        except Exception as error:  # the HTTP client's own errors share no base with the hub's
            raise UserError(f"{repository} {hub_problem(error)}") from None
    return f"{PREFIX}{repository}@{commit}{path}"


def refusal(error: Exception) -> str | None:
    """If the hub gave this error. Its file system turns a missing repository or revision into a missing file."""
    for cause in (error, error.__cause__):
        if isinstance(cause, Exception) and type(cause).__module__.startswith("huggingface_hub"):
            return hub_problem(cause)
    return None
