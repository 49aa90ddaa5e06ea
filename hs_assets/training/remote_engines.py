"""Engines in processes of their own, each serving all the ranks of its node.

A rank opens a connection for each batch, on a Unix socket in a private folder. The states come back in shared memory.
"""

import itertools
import socket
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, wait

import torch
from torch import Tensor

from hs_assets.engines.capture import CaptureEngine
from hs_assets.states.shards import Batch
from hs_assets.training.loader import uploaded_ahead
from hs_assets.training.online import InProcessProvider, Tokens
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.memory import is_out_of_memory
from hs_assets.utils.transfer import Transfer

REQUESTS_PER_ENGINE = 4  # from one rank at a time


@dataclass(frozen=True)
class _Arrived:
    tokens: Tokens
    states: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.states]

    def decode(self, dtype: torch.dtype) -> Batch:
        return self.tokens.with_states(self.states.to(dtype))


class Remote:
    """Asks the engines in turn, from the `first`."""

    def __init__(self, addresses: list[str], first: int) -> None:
        self._addresses, self._turns = addresses, itertools.count(first)

    def __call__(
        self, batches: Iterable[Tokens], held_tokens: int, device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        def fetch(tokens: Tokens) -> _Arrived:
            with Client(self._addresses[next(self._turns) % len(self._addresses)], "AF_UNIX") as engine:
                engine.send(tokens)
                answer = engine.recv()
            if isinstance(answer, Exception):
                raise answer
            states = answer["states"].pin_memory() if device.type == "cuda" else answer["states"]
            return _Arrived(tokens, states.to(device, non_blocking=True))

        threads = REQUESTS_PER_ENGINE * len(self._addresses)
        least = held_tokens // (2 * threads)  # or thousands of small batches would wait, each an open file
        return uploaded_ahead(fetch, batches, device, dtype, threads, held_tokens, lambda own: max(len(own), least))


class _Requests:
    """Waits for a request only while the engine has nothing to do, so that an engine may read ahead."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener, self.open = listener, deque[Connection]()

    def __iter__(self) -> "_Requests":
        return self

    def __next__(self) -> Tokens:
        if self.open and not wait([self._listener], 0):
            raise StopIteration
        self.open.append(Connection(self._listener.accept()[0].detach()))
        return self.open[-1].recv()


def serve(engine: CaptureEngine, listener: socket.socket, held_tokens: int) -> None:
    """Until the process is ended."""
    supply, requests = InProcessProvider(engine), _Requests(listener)
    with ThreadPoolExecutor(2) as senders:
        while True:
            try:
                for _, states in supply.states(requests, held_tokens):
                    answer = Transfer({"states": states})
                    senders.submit(_answer, requests.open.popleft(), answer)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                while requests.open:  # the ranks will ask for less
                    senders.submit(_answer, requests.open.popleft(), torch.OutOfMemoryError(first_line(error)))


def _answer(rank: Connection, answer: Transfer | Exception) -> None:
    with rank:
        try:
            rank.send(answer)
        except RuntimeError as error:
            mend = "Lower states.buffer_gib, or enlarge /dev/shm (cluster.shared_memory)."
            rank.send(UserError(f"The engine cannot hand its states over: {first_line(error)} {mend}"))
