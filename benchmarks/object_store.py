"""Transfers to and from an S3 server that holds each connection to a rate, beside s3fs's serial transfers.

    python -m benchmarks.object_store [--slowdown 15] [--only capture save resume]

It needs SeaweedFS's `weed` on PATH. A connection carries 90 MB/s divided by the slowdown, so that a small machine can
be both client and server. `scaled_mb_per_s` is the measured rate times the slowdown. CPU time does not scale:
`event_loop_s_per_gb` is what the one thread of s3fs spends, which more cores cannot shorten.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import s3fs
import torch
from fsspec.asyn import sync

from benchmarks.servers.seaweed import BUCKET, seaweed
from hs_assets.states.capture import WRITER_THREADS
from hs_assets.store import transfers
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
from hs_assets.store.tensors import write_tensors
from hs_assets.training import checkpoints
from hs_assets.training.distributed import Ranks
from hs_assets.utils.progress import Progress

CONNECTION_BYTES_PER_SECOND = 90e6
STATES_FILE_BYTES = 128 << 20  # one batch of 8,000 tokens at Qwen3-8B's shape
TENSOR_BYTES = 64 << 20  # one float32 matrix of 4096 by 4096
TENSORS = 8

Job = tuple[Callable[[], object], int]  # the work to be timed, and the bytes that it moves


def capture(store: Store) -> Job:
    """Write files of states as capture's writer threads do."""
    states = {"states": _noise(STATES_FILE_BYTES)}

    def write() -> None:
        with Writer(Artifact(store, "states")) as writer, ThreadPoolExecutor(WRITER_THREADS) as pool:
            list(pool.map(lambda number: write_tensors(writer, str(number), states), range(WRITER_THREADS)))
            writer.commit()

    return write, WRITER_THREADS * STATES_FILE_BYTES


def save(store: Store) -> Job:
    """Save a checkpoint."""
    tensor = _noise(TENSOR_BYTES)
    state = [(str(number), tensor) for number in range(TENSORS)]
    return partial(_checkpoints(store).save, 1, state), TENSORS * TENSOR_BYTES


def resume(store: Store) -> Job:
    """Find and load a checkpoint."""
    write, size = save(store)
    write()
    tensor = _noise(TENSOR_BYTES)

    def load() -> None:
        saved = _checkpoints(store)
        saved.find_latest(Progress())
        for number in range(TENSORS):
            saved.load(str(number), tensor)

    return load, size


ROWS = {"capture": capture, "save": save, "resume": resume}


@contextmanager
def serial_transfers() -> Iterator[None]:
    """Move each file through s3fs's own stream, and a checkpoint's files one after another."""

    def upload(fs: Any, path: str) -> IO[bytes]:
        return fs.open(path, "wb")

    def download(fs: Any, path: str) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with fs.open(path, "rb") as stream:
            shutil.copyfileobj(stream, copy, transfers.PART_BYTES)
        copy.seek(0)
        return copy

    with (
        patch.multiple(transfers, upload=upload, download=download),
        patch.object(checkpoints, "WRITER_THREADS", 1),
    ):
        yield


def _checkpoints(store: Store) -> checkpoints.Checkpoints:
    return checkpoints.Checkpoints(store, "draft", None, Ranks(), "")


def _noise(size: int) -> torch.Tensor:
    return torch.randint(256, [size], dtype=torch.uint8)


def _event_loop_seconds(store: Store) -> float:
    """Return the CPU time of s3fs's event loop. A process has only one."""

    async def read_clock() -> float:
        return time.thread_time()

    return sync(store.fs.loop, read_clock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--slowdown", type=float, default=15)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, seaweed(Path(folder, "s3")) as server:
        os.environ.update(server.settings | server.credentials, HS_ASSETS_HOME=folder)
        s3fs.S3FileSystem.read_timeout *= options.slowdown  # or the slowdown would make it send parts again
        warm_up, _ = capture(Store(f"s3://{BUCKET}/warm-up"))
        warm_up()  # a new server stalls on its first large uploads
        for row in options.only:
            for way, transfer in {"serial": serial_transfers, "concurrent": ExitStack}.items():
                store = Store(f"s3://{BUCKET}/{row}-{way}")
                server.bytes_per_second = float("inf")
                work, size = ROWS[row](store)
                server.bytes_per_second = CONNECTION_BYTES_PER_SECOND / options.slowdown
                began, cpu_before = time.perf_counter(), _event_loop_seconds(store)
                with transfer():
                    work()
                seconds = time.perf_counter() - began
                result = {
                    "seconds": round(seconds, 1),
                    "mb_per_s": round(size / 1e6 / seconds, 1),
                    "scaled_mb_per_s": round(options.slowdown * size / 1e6 / seconds),
                    "event_loop_s_per_gb": round((_event_loop_seconds(store) - cpu_before) / (size / 1e9), 2),
                }
                print(json.dumps({"row": row, "way": way, **result}), flush=True)
                store.delete("")


if __name__ == "__main__":
    main()
