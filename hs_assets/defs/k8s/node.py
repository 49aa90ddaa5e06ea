"""One pod of a draft's Indexed Job: `python -m hs_assets.defs.k8s.node RECIPE VERSION JOB NODES RANKS`.

The pods and the op that started them talk through the store, so they need no Service and no DNS.
"""

import os
import signal
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.registry.versions import list_versions
from hs_assets.stages.worker import Worker
from hs_assets.store.store import Record, Store
from hs_assets.utils.errors import UserError
from hs_assets.utils.processes import STOPPED_STATUS, ChildKilled
from hs_assets.utils.progress import Progress
from hs_assets.utils.secrets import redact

ADDRESS = "HS_ASSETS_POD_ADDRESS"
REPORT_SECONDS = 10
LAST_WORDS = 50


class Bulletin(Record):
    """What a node has to say."""

    meeting: tuple[str, int] | None = None
    total: int | None = None
    done: int = 0
    note: str = ""
    said: dict[int, str] = {}  # noqa: RUF012
    error: str | None = None  # one that another attempt would meet again


def bulletins(job: str) -> str:
    return f"meetings/{job}"


def read_bulletin(store: Store, job: str, index: int) -> Bulletin:
    return store.read(f"{bulletins(job)}/{index}.json", Bulletin) or Bulletin()


class _Posted(Progress):
    def __init__(self, store: Store, job: str, index: int) -> None:
        self._store, self._path, self._due = store, f"{bulletins(job)}/{index}.json", 0.0
        self.bulletin = Bulletin()

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self.bulletin.total, self.bulletin.done = total, done

    def say(self, message: str) -> None:
        print(message := redact(message), file=sys.stderr)
        said = self.bulletin.said
        said[number := max(said, default=0) + 1] = message
        said.pop(number - LAST_WORDS, None)
        self.post()

    def advance(self, amount: int, note: str = "") -> None:
        self.bulletin.done, self.bulletin.note = self.bulletin.done + amount, note
        if time.monotonic() >= self._due:
            self.post()

    def post(self, needed: bool = False) -> None:
        self._due = time.monotonic() + REPORT_SECONDS
        with suppress(*() if needed else (UserError,)):
            self._store.replace(self._path, self.bulletin)


def main(recipe: str, version: str, job: str, nodes: str, ranks: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a container's first process would ignore it
    from hs_assets.training.launch import Node, rendezvous_at

    store, index = Store(), int(os.environ["JOB_COMPLETION_INDEX"])
    posted = _Posted(store, job, index)
    try:
        pipeline = Pipeline(load_recipe(Path(recipe)), store)
        inputs = {own.name: own.inputs for own in list_versions(store, pipeline.recipe.name)}[version]
        with ExitStack() as cleanup:
            if index == 0:
                posted.bulletin.meeting = cleanup.enter_context(rendezvous_at(os.environ[ADDRESS]))
                posted.post(needed=True)
            while not (meeting := read_bulletin(store, job, 0).meeting):
                time.sleep(1)
            worker = cleanup.enter_context(closing(Worker(posted)))
            worker.train(pipeline, inputs, Node(int(ranks), index, int(nodes), meeting))
    except KeyboardInterrupt:
        return STOPPED_STATUS
    except UserError as error:
        print(f"Error: {(problem := redact(str(error)))}", file=sys.stderr)
        posted.bulletin.error = None if isinstance(error, ChildKilled) else problem
        return 1
    finally:
        posted.post()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
