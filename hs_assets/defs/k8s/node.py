"""One pod of a draft's Indexed Job: `python -m hs_assets.defs.k8s.node RECIPE VERSION JOB NODES RANKS`.

The pods and the op that started them communicate through the store, so they need no Service and no DNS.
"""

import os
import signal
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from pydantic import Field

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.registry.versions import list_versions
from hs_assets.stages.worker import Worker
from hs_assets.store import paths
from hs_assets.store.store import Record, Store
from hs_assets.utils.errors import UserError
from hs_assets.utils.processes import STOPPED_STATUS, ChildKilled
from hs_assets.utils.progress import Progress
from hs_assets.utils.secrets import redact

ADDRESS_VARIABLE = "HS_ASSETS_POD_ADDRESS"
REPORT_SECONDS = 10
MESSAGES_KEPT = 50


class NodeStatus(Record):
    """A node's progress and messages, for the op that watches the Job."""

    meeting: tuple[str, int] | None = None  # the rendezvous address, which the first node publishes
    total: int | None = None
    done: int = 0
    note: str = ""
    said: dict[int, str] = Field(default={})  # the latest messages, by their numbers
    error: str | None = None  # set only if another attempt would fail in the same way


def read_node_status(store: Store, job: str, index: int) -> NodeStatus:
    """Return what a node of the Job last published, or an empty status."""
    return store.read(paths.rendezvous(job, index), NodeStatus) or NodeStatus()


class _StatusReporter(Progress):
    """Publishes this node's progress in the store."""

    def __init__(self, store: Store, job: str, index: int) -> None:
        self.status = NodeStatus()
        self._store = store
        self._path = paths.rendezvous(job, index)
        self._next_report = 0.0

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self.status.total = total
        self.status.done = done

    def say(self, message: str) -> None:
        message = redact(message)
        print(message, file=sys.stderr)
        number = max(self.status.said, default=0) + 1
        self.status.said[number] = message
        self.status.said.pop(number - MESSAGES_KEPT, None)
        self.try_to_publish()

    def advance(self, amount: int, note: str = "") -> None:
        self.status.done += amount
        self.status.note = note
        if time.monotonic() >= self._next_report:
            self.try_to_publish()

    def publish(self) -> None:
        """Write the status to the store."""
        self._next_report = time.monotonic() + REPORT_SECONDS
        self._store.replace(self._path, self.status)

    def try_to_publish(self) -> None:
        """Write the status if the store can be reached. Training does not stop for a lost report."""
        with suppress(UserError):
            self.publish()


def main(recipe: str, version: str, job: str, nodes: str, ranks: str) -> int:
    """Train this node's part of the version's draft, and return the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a container's first process would ignore it
    from hs_assets.training.launch import Node, rendezvous_at

    store = Store()
    index = int(os.environ["JOB_COMPLETION_INDEX"])
    reporter = _StatusReporter(store, job, index)
    try:
        pipeline = Pipeline(load_recipe(Path(recipe)), store)
        specs = {stored.name: stored.inputs for stored in list_versions(store, pipeline.recipe.name)}
        with ExitStack() as cleanup:
            if index == 0:
                reporter.status.meeting = cleanup.enter_context(rendezvous_at(os.environ[ADDRESS_VARIABLE]))
                reporter.publish()
            node = Node(int(ranks), index, int(nodes), _wait_for_rendezvous(store, job))
            worker = cleanup.enter_context(closing(Worker(reporter)))
            worker.train(pipeline, specs[version], node)
    except KeyboardInterrupt:
        return STOPPED_STATUS
    except UserError as error:
        message = redact(str(error))
        print(f"Error: {message}", file=sys.stderr)
        if not isinstance(error, ChildKilled):
            reporter.status.error = message
        return 1
    finally:
        reporter.try_to_publish()
    return 0


def _wait_for_rendezvous(store: Store, job: str) -> tuple[str, int]:
    while not (address := read_node_status(store, job, 0).meeting):
        time.sleep(1)
    return address


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
