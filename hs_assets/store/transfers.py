"""Moves large files to and from an object store in parts, over several connections. One carries about 90 MB/s."""

import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from hs_assets.store import s3

PART_BYTES = 16 << 20  # S3 allows 10,000 parts, so a file may have 156 GiB
MAX_PARTS = 32  # in flight in one process, whatever the number of files. That bounds their memory

_part_slots = threading.BoundedSemaphore(MAX_PARTS)


def download(fs: Any, path: str) -> IO[bytes]:
    """Return a temporary copy of an object, open at its start. It is on disk if it has more than one part."""
    size = fs.size(path)
    copy = SpooledTemporaryFile(PART_BYTES)  # noqa: SIM115
    if size > PART_BYTES:
        copy.rollover()
    writing = threading.Lock()

    def fetch(start: int) -> None:
        data = s3.read(fs, path, start, min(start + PART_BYTES, size))
        with writing:
            copy.seek(start)
            copy.write(data)

    try:
        with _Parts() as parts:
            for start in range(0, size, PART_BYTES):
                parts.start(fetch, start)
            parts.results()
    except BaseException:
        copy.close()
        raise
    copy.seek(0)
    return copy


@contextmanager
def upload(fs: Any, path: str) -> Iterator[Any]:
    """Yield a stream to an object in S3, which appears when the block ends. An error leaves nothing behind."""
    stream = _Upload(fs, path)
    try:
        with stream.parts:
            yield stream
            stream.complete()
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            stream.abort()
        raise


class _Parts:
    """The requests for one file's parts. When its block ends, none is running any more."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MAX_PARTS)
        self._requests: list[Future] = []
        self._error: BaseException | None = None

    def start(self, request: Callable[..., Any], *arguments: Any) -> None:
        """Wait for a free slot, and start a request in the background. Raises the error of an earlier one."""
        if self._error:
            raise self._error
        _part_slots.acquire()
        future = self._pool.submit(request, *arguments)
        future.add_done_callback(self._finished)
        self._requests.append(future)

    def results(self) -> list[Any]:
        """Wait for the requests, and return their results in order."""
        return [request.result() for request in self._requests]

    def _finished(self, request: Future) -> None:
        self._error = self._error or request.exception()
        _part_slots.release()

    def __len__(self) -> int:
        return len(self._requests)

    def __enter__(self) -> "_Parts":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()


class _Upload(io.RawIOBase):
    """A multipart upload that sends each part once it is full. s3fs would send them one after another."""

    def __init__(self, fs: Any, path: str) -> None:
        self.parts = _Parts()
        self._fs = fs
        self._path = path
        bucket, key, _ = fs.split_path(path)
        self._address = {"Bucket": bucket, "Key": key}
        self._buffer = bytearray()
        self._upload_id: str | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        taken = 0
        while taken < len(view):
            if len(self._buffer) == PART_BYTES:  # Cloudflare's R2 refuses parts that differ in size
                self._send_buffer()
            piece = view[taken : taken + PART_BYTES - len(self._buffer)]
            self._buffer += piece
            taken += len(piece)
        return taken

    def complete(self) -> None:
        """Send what is left, and make the object appear. A file of one part takes one request."""
        if not self._upload_id:
            self._fs.pipe_file(self._path, bytes(self._buffer))
            return
        self._send_buffer()
        parts = {"Parts": self.parts.results()}
        self._call("complete_multipart_upload", UploadId=self._upload_id, MultipartUpload=parts)

    def abort(self) -> None:
        """Delete the parts that were sent."""
        if self._upload_id:
            self._call("abort_multipart_upload", UploadId=self._upload_id)

    def _send_buffer(self) -> None:
        self._upload_id = self._upload_id or self._call("create_multipart_upload")["UploadId"]
        self.parts.start(self._send_part, len(self.parts) + 1, self._buffer)
        self._buffer = bytearray()

    def _send_part(self, number: int, data: bytearray) -> dict[str, Any]:
        reply = s3.upload_part(self._fs, **self._address, UploadId=self._upload_id, PartNumber=number, Body=data)
        return {"PartNumber": number} | {key: reply[key] for key in ("ETag", "ChecksumSHA256") if key in reply}

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        """Make a request through s3fs, which retries it and adds the user's settings, such as encryption."""
        return self._fs.call_s3(method, **self._address, **self._fs.req_kw, **arguments)
