"""A recipe's URLs that may hold a secret, and so may be given as the name of an environment variable."""

import os
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from hs_assets.utils.errors import UserError

VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def resolve_url(written: str, key: str) -> str:
    """Return the URL that a recipe's key stands for on this machine."""
    variable = VARIABLE.fullmatch(written)
    if not variable:
        return written
    name = variable[1] or variable[2]
    url = os.environ.get(name, "").strip()
    if not _is_http(url):
        raise UserError(f"{key} names the variable {name}, which holds no http:// or https:// URL here. Set it.")
    return url


def host_of(url: str) -> str:
    """Return a URL's host and port, which are all of it that may be shown: a webhook's path is its password."""
    return urlsplit(url).netloc.rpartition("@")[2]


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _check(written: str) -> str:
    if not VARIABLE.fullmatch(written) and not _is_http(written):
        raise ValueError("write an http:// or https:// URL, or $NAME for an environment variable that holds one")
    return written


HttpUrl = Annotated[str, AfterValidator(_check)]
