"""Run an `hs-assets` command, and note when each stage works: python -m benchmarks.timeline EVENTS.jsonl ARGUMENT..."""

import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from hs_assets.cli import display
from hs_assets.cli.main import main
from hs_assets.store.artifacts import MANIFEST

STAGE_FOLDERS = {"answers": "answers", "tokens": "tokens", "states": "states", "draft": "drafts"}


class NotingLines(display._Lines):
    """Also appends to a file when a task begins to work, which is once its engine is loaded or its first batch done."""

    file: Path

    def loaded(self) -> None:
        super().loaded()
        if self.label == "answers":  # whose first report is of a whole answer
            self._note()

    def advance(self, amount: int, note: str = "") -> None:
        if self.label and self._first_report is None:
            self._note()
        super().advance(amount, note)

    def _note(self) -> None:
        with self.file.open("a") as events:
            print(json.dumps([self.label, time.time()]), file=events)


class StageWork(NamedTuple):
    began: float  # the time at which its start-up was over
    ended: float  # the time of its last commit
    tokens: int


def stage_work(events: Path, store: Path, stage: str) -> StageWork | None:
    """Return when a stage worked, or None if it has committed nothing."""
    manifests = list((store / STAGE_FOLDERS[stage]).rglob(MANIFEST))
    if not manifests:
        return None
    committed = max(file.stat().st_mtime for file in manifests)
    tokens = sum(json.loads(file.read_text())["facts"]["tokens"] for file in manifests)
    return StageWork(_beginnings(events)[stage], committed, tokens)


def stage_times(events: Path, store: Path, began: float, ended: float) -> dict[str, dict[str, Any]]:
    """Return each stage's tokens, and its seconds of start-up and of work. The seconds add up to the whole command."""
    stages = {}
    for stage in STAGE_FOLDERS:
        work = stage_work(events, store, stage)
        if not work:
            return stages
        stages[stage] = {"start": work.began - began, "work": work.ended - work.began, "tokens": work.tokens}
        began = work.ended
    if evaluation_began := _beginnings(events).get("evaluation"):  # with the release
        stages["evaluation"] = {"start": evaluation_began - began, "work": ended - evaluation_began}
    return stages


def _beginnings(events: Path) -> dict[str, float]:
    """Return the time at which each task first began to work."""
    return dict(map(json.loads, reversed(events.read_text().splitlines())))


if __name__ == "__main__":
    NotingLines.file = Path(sys.argv.pop(1))
    display._Lines = NotingLines
    main()
