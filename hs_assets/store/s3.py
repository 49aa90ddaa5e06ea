"""What a store needs of S3 and compatible servers, where s3fs alone does not give it."""

import threading
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Any

import fsspec

from hs_assets.utils.errors import UserError

REQUESTS = 32  # to an object store at once
SCHEMES = ("s3://", "s3a://")

_client_lock = threading.Lock()  # or each of a file's first parts would make a client


def options(url: str) -> dict[str, Any]:
    """Return the options with which fsspec opens a store's URL."""
    if not fsspec.core.split_protocol(url)[0]:
        return {}
    found: dict[str, Any] = {"use_listings_cache": False}  # it would hide what other processes have written since
    if url.startswith(SCHEMES):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        found["config_kwargs"] = {"max_pool_connections": 2 * REQUESTS, **configured}
    return found


def read(fs: Any, path: str, start: int, end: int | None = None) -> bytes:
    """Return a range of a file's bytes. A range past the end is empty, as on a disk.

    It takes one request. Given no range, s3fs would first ask for the size.
    """
    try:
        return fs.cat_file(path, start=start, end=end)
    except OSError as error:
        if _status(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        return b""


def create(fs: Any, path: str, data: bytes) -> None:
    """Write an object, or raise FileExistsError if another writer was first. s3fs knows only Amazon's reply."""
    try:
        fs.pipe_file(path, data, mode="create")
    except OSError as error:
        if _status(error) not in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):  # 409: it is still writing
            raise
        raise FileExistsError(path) from None


def upload_part(fs: Any, **arguments: Any) -> dict[str, Any]:
    """Send one part of a multipart upload from the calling thread, with the file system's settings.

    s3fs would hash and copy the parts of all threads in its one event loop, which manages about 400 MB/s.
    """
    with _client_lock:
        client = _blocking_client(fs, id(fs))
    accepted = client.meta.service_model.operation_model("UploadPart").input_shape.members
    settings = {name: value for name, value in fs.s3_additional_kwargs.items() if name in accepted}
    return client.upload_part(**settings | fs.req_kw | arguments)


@cache
def _blocking_client(fs: Any, identity: int) -> Any:
    """Return a botocore client for a file system. Two that compare equal may have read other variables."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    config = {
        "connect_timeout": fs.connect_timeout,
        "read_timeout": 120,
        "retries": {"mode": "standard", "max_attempts": 10},
    }
    if fs.anon:
        config["signature_version"] = UNSIGNED
    config |= {name: value for name, value in fs.config_kwargs.items() if name in Config.OPTION_DEFAULTS}
    settings = {
        "aws_access_key_id": fs.key,
        "aws_secret_access_key": fs.secret,
        "aws_session_token": fs.token,
        "endpoint_url": fs.endpoint_url,
        "use_ssl": fs.use_ssl,
    }
    session = Session(profile=fs.kwargs.get("profile"))
    return session.create_client("s3", config=Config(**config), **settings | fs.client_kwargs)


@cache
def require_conditional_writes(fs: Any, probe: str) -> None:
    """Refuse a server that ignores If-None-Match. Two writers would both win, and each remove the other's files."""
    with suppress(FileExistsError):
        for _ in range(2):
            create(fs, probe, b"Written to check that the store refuses to write it again.\n")
        raise UserError(
            "The store that HS_ASSETS_STORE names ignores conditional writes (If-None-Match), so commits to it "
            "would not be safe. Upgrade its server, or use a volume."
        )


def lacks_bucket(error: Exception) -> bool:
    """Return whether the bucket does not exist.

    s3fs raises FileNotFoundError for that too, so a misspelt bucket would pass for a store that has lost everything.
    """
    return _response(error).get("Error", {}).get("Code") == "NoSuchBucket"


def is_client_error(error: Exception) -> bool:
    """Return whether an error comes from an object store's client. s3fs turns only some of them into an OSError."""
    kinds: list[type[Exception]] = []
    with suppress(ImportError):  # both come with s3fs, which is optional
        from aiohttp import ClientError as HttpClientError

        kinds.append(HttpClientError)
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        kinds += [BotoCoreError, ClientError, ResponseParserError]
    return isinstance(error, tuple(kinds))


def _status(error: Exception) -> int | None:
    return _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")


def _response(error: Exception) -> dict[str, Any]:
    """Return the server's response, from the botocore error that s3fs has translated."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}
