"""What a store needs of S3 and its likes, where s3fs alone does not give it."""

from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Any

import fsspec

from hs_assets.utils.errors import UserError

REQUESTS = 32  # to an object store at once
PROBE = "conditional-write"


def options(url: str) -> dict[str, Any]:
    if "://" not in url:
        return {}
    found: dict[str, Any] = {"use_listings_cache": False}  # it would hide what other processes have written since
    if url.startswith(("s3://", "s3a://")):
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        found["config_kwargs"] = {"max_pool_connections": 2 * REQUESTS, **own}
        found["fixed_upload_size"] = True  # Cloudflare's R2 refuses an upload whose parts differ in size
    return found


def read(fs: Any, path: str, start: int, end: int | None = None) -> bytes:
    """In one request: given no range, s3fs first asks for the size. There is nothing past the end, as on a disk."""
    try:
        return fs.cat_file(path, start=start, end=end)
    except OSError as error:
        if _status(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        return b""


def create(fs: Any, path: str, data: bytes) -> None:
    """Raises FileExistsError if another writer was first, which s3fs itself does only for Amazon's wording."""
    try:
        fs.pipe_file(path, data, mode="create")
    except OSError as error:
        if _status(error) not in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):  # 409: it is still writing
            raise
        raise FileExistsError(path) from None


@cache
def require_conditional_writes(fs: Any, probe: str) -> None:
    """On a server that ignores the condition two writers would both win, and each remove the other's files."""
    with suppress(FileExistsError):
        for _ in range(2):
            create(fs, probe, b"Written to check that the store refuses to write it again.\n")
        raise UserError(
            "The store that HS_ASSETS_STORE names ignores conditional writes (If-None-Match), so commits to it "
            "would not be safe. Upgrade its server, or use a volume."
        )


def lacks_bucket(error: Exception) -> bool:
    """s3fs raises FileNotFoundError for that too, so a misspelt bucket would pass for a store that has lost all."""
    return _response(error).get("Error", {}).get("Code") == "NoSuchBucket"


def _status(error: Exception) -> int | None:
    return _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")


def _response(error: Exception) -> dict[str, Any]:
    """Of the botocore error that s3fs has translated."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}
