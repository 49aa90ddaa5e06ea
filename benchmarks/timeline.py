"""Run an `hs-assets` command, and note when each stage works: python -m benchmarks.timeline EVENTS.jsonl ARGUMENT..."""

import json
import sys
import time
from pathlib import Path
from typing import Any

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


def stage_times(events: Path, store: Path, began: float, ended: float) -> dict[str, dict[str, Any]]:
    """Return each stage's tokens, and its seconds of start-up and of work. The seconds add up to the whole command."""
    work_began = dict(map(json.loads, reversed(events.read_text().splitlines())))
    stages = {}
    for stage, folder in STAGE_FOLDERS.items():
        manifests = list((store / folder).rglob(MANIFEST))
        if not manifests:
            return stages
        committed = max(file.stat().st_mtime for file in manifests)
        tokens = sum(json.loads(file.read_text())["facts"]["tokens"] for file in manifests)
        stages[stage] = {"start": work_began[stage] - began, "work": committed - work_began[stage], "tokens": tokens}
        began = committed
    if "evaluation" in work_began:  # with the release
        stages["evaluation"] = {"start": work_began["evaluation"] - began, "work": ended - work_began["evaluation"]}
    return stages


if __name__ == "__main__":
    NotingLines.file = Path(sys.argv.pop(1))
    display._Lines = NotingLines
    main()
