"""Online training with engines in separate processes, each of which serves all the ranks of its node.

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
from hs_assets.training.loader import prefetch_to_device
from hs_assets.training.online import InProcessProvider, TokenBatch
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.memory import is_out_of_memory
from hs_assets.utils.transfer import Transfer

REQUESTS_PER_ENGINE = 4  # in flight from one rank


@dataclass(frozen=True)
class _ReceivedBatch:
    tokens: TokenBatch
    states: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.states]

    def decode(self, dtype: torch.dtype) -> Batch:
        return self.tokens.with_states(self.states.to(dtype))


class RemoteProvider:
    """Gets hidden states from the engines at `addresses`, round-robin, starting with the one numbered `first`."""

    def __init__(self, addresses: list[str], first: int) -> None:
        self._addresses = addresses
        self._turns = itertools.count(first)

    def __call__(
        self, batches: Iterable[TokenBatch], max_buffered: int, device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        threads = REQUESTS_PER_ENGINE * len(self._addresses)

        def fetch(tokens: TokenBatch) -> _ReceivedBatch:
            with Client(self._addresses[next(self._turns) % len(self._addresses)], "AF_UNIX") as engine:
                engine.send(tokens)
                reply = engine.recv()
            if isinstance(reply, Exception):
                raise reply
            states = reply["states"].pin_memory() if device.type == "cuda" else reply["states"]
            return _ReceivedBatch(tokens, states.to(device, non_blocking=True))

        def size(tokens: TokenBatch) -> int:
            # Without a minimum, thousands of small batches could wait in the buffer, each with an open file.
            return max(len(tokens), max_buffered // (2 * threads))

        return prefetch_to_device(fetch, batches, device, dtype, threads, max_buffered, size)


class _RequestQueue:
    """An iterator over the ranks' requests, which can be resumed after it has stopped.

    It blocks only while the engine has nothing to do, so that the engine can read ahead without waiting.
    """

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self.unanswered: deque[Connection] = deque()

    def __iter__(self) -> "_RequestQueue":
        return self

    def __next__(self) -> TokenBatch:
        if self.unanswered and not wait([self._listener], 0):
            raise StopIteration
        client, _ = self._listener.accept()
        self.unanswered.append(Connection(client.detach()))
        return self.unanswered[-1].recv()


def serve(engine: CaptureEngine, listener: socket.socket, max_buffered: int) -> None:
    """Answer the ranks' requests for hidden states until the process is ended."""
    provider = InProcessProvider(engine)
    requests = _RequestQueue(listener)
    with ThreadPoolExecutor(2) as senders:
        while True:
            try:
                for _, states in provider.states(requests, max_buffered):
                    reply = Transfer({"states": states})
                    senders.submit(_send, requests.unanswered.popleft(), reply)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                while requests.unanswered:  # the ranks will back off to smaller batches
                    senders.submit(_send, requests.unanswered.popleft(), torch.OutOfMemoryError(first_line(error)))


def _send(rank: Connection, reply: Transfer | Exception) -> None:
    with rank:
        try:
            rank.send(reply)
        except RuntimeError as error:
            fix = "Lower states.buffer_gib, or enlarge /dev/shm (cluster.shared_memory)."
            rank.send(UserError(f"The engine cannot send its states to the trainer: {first_line(error)} {fix}"))
