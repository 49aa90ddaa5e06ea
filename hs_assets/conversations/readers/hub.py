"""Resolve a hub dataset's revision to a commit, and explain the hub's errors."""

import re
from urllib.parse import unquote

from hs_assets.utils.errors import UserError, hub_problem

PREFIX = "hf://datasets/"
ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(/.*)?")
COMMIT = re.compile(r"[0-9a-f]{40}")


def at_commit(location: str, revision: str | None) -> str:
    """Return the address with the commit that its revision names now. A full commit hash needs no request."""
    address = ADDRESS.fullmatch(location.removeprefix(PREFIX))
    if not address:
        raise UserError(f"{location} names no dataset. Write {PREFIX}OWNER/NAME.")
    repository, written, path = address.groups("")
    if written and revision and unquote(written) != revision:
        raise UserError(f"its path names the revision {written}, and `revision` names {revision}. Remove one.")
    commit = revision or unquote(written)
    if not COMMIT.fullmatch(commit):
        from huggingface_hub import HfApi

        try:
            commit = str(HfApi().dataset_info(repository, revision=commit or None, timeout=30).sha)
        except Exception as error:  # the HTTP client's own errors share no base class with the hub's
            raise UserError(f"{repository} {hub_problem(error)}") from None
    return f"{PREFIX}{repository}@{commit}{path}"


def refusal(error: Exception) -> str | None:
    """Return why the hub refused a request, or None if the error is not the hub's.

    The hub's file system reports a missing repository or revision as a missing file, with the real error as its cause.
    """
    from huggingface_hub import errors

    hub_errors = (errors.HfHubHTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled)
    for cause in (error, error.__cause__):
        if isinstance(cause, hub_errors):
            return hub_problem(cause)
    return None
