"""Several copies of a generation engine on one device, each in a process of its own.

An engine's scheduler is Python code on one core. For a small target it takes longer than the GPU's work, so one engine
leaves most of the GPU idle.
"""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from hs_assets.engines.generation import GenerationEngine, GenerationRequest, Reply
from hs_assets.utils.isolated import Isolated

ROUND_SECONDS = 0.1  # for which a replica works before it reports its replies and takes new requests

Requests = list[tuple[int, GenerationRequest]]
Replies = list[tuple[int, Reply]]


@dataclass
class _Replica:
    process: Isolated
    unsent: Requests = field(default_factory=list)
    unanswered: int = 0  # including the unsent ones
    round: Future[Replies] | None = None


class ReplicatedEngine:
    """A generation engine that gives each request to the replica that has the fewest."""

    def __init__(self, load_engine: Callable[[], GenerationEngine], count: int) -> None:
        """Start `count` processes, which all call `load_engine` at the same time. It must be picklable."""
        self._replicas: list[_Replica] = []
        with ExitStack() as cleanup:
            self._threads = cleanup.enter_context(ThreadPoolExecutor(count))
            for _ in range(count):
                process = Isolated(SimpleNamespace, sees_gpus=True)
                cleanup.callback(process.close)  # which also ends the wait of its thread
                self._replicas.append(_Replica(process))
            loading = [self._threads.submit(replica.process.call, _load, load_engine) for replica in self._replicas]
            self.concurrency = sum(loaded.result() for loaded in loading)
            self._cleanup = cleanup.pop_all()

    def submit(self, key: int, request: GenerationRequest) -> None:
        replica = min(self._replicas, key=lambda replica: replica.unanswered)
        replica.unsent.append((key, replace(request, history=[], tools=None)))  # only a server reads those
        replica.unanswered += 1

    def collect(self) -> Replies:
        self._start_rounds()
        wait([replica.round for replica in self._replicas if replica.round], return_when=FIRST_COMPLETED)
        replies: Replies = []
        for replica in self._replicas:
            if replica.round and replica.round.done():
                finished = replica.round.result()
                replica.round = None
                replica.unanswered -= len(finished)
                replies += finished
        self._start_rounds()  # so that the replicas work while the caller handles the replies
        return replies

    def close(self) -> None:
        self._cleanup.close()

    def _start_rounds(self) -> None:
        for replica in self._replicas:
            if replica.unanswered and not replica.round:
                replica.round = self._threads.submit(replica.process.call, _work, replica.unsent, replica.unanswered)
                replica.unsent = []


# The rest runs in a replica's process.


def _load(state: SimpleNamespace, load_engine: Callable[[], GenerationEngine]) -> int:
    """Load the engine, and return its concurrency."""
    state.engine = load_engine()
    return state.engine.concurrency


def _work(state: SimpleNamespace, requests: Requests, unanswered: int) -> Replies:
    """Submit the requests, and return the replies that one round of work gives."""
    for key, request in requests:
        state.engine.submit(key, request)
    deadline = time.monotonic() + ROUND_SECONDS
    replies: Replies = []
    while len(replies) < unanswered and time.monotonic() < deadline:
        replies += state.engine.collect()
    return replies
