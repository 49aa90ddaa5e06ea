"""Watch a stage through its progress reports."""

import os
import threading
import time
from pathlib import Path

import torch

from hs_assets.utils.progress import Progress


class Meter(Progress):
    """Notes when each batch is reported and, from the `settled`-th on, samples host memory and GPU activity."""

    def __init__(self, settled: int = 1) -> None:
        self.began = time.perf_counter()
        self.reports: list[tuple[float, int]] = []
        self.resident: list[float] = []
        self.busy: list[int] = []
        self.settled = settled
        self._stop = threading.Event()

    def advance(self, amount: int, note: str = "") -> None:
        if len(self.reports) + 1 in (1, self.settled) and torch.cuda.is_available():
            torch.cuda.synchronize()
        self.reports.append((time.perf_counter(), amount))
        if len(self.reports) == self.settled:
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        while not self._stop.is_set():
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.resident.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**30)
            self.busy.append(torch.cuda.utilization() if torch.cuda.is_available() else 0)
            self._stop.wait(0.2)

    def stop(self) -> dict[str, float]:
        self._stop.set()
        (first, _), (settled, _), (last, _) = self.reports[0], self.reports[self.settled - 1], self.reports[-1]
        busy = self.busy[: max(1, int((last - settled) / 0.2))]
        return {
            "first_batch_s": first - self.began,
            "settled_tokens_per_s": sum(n for _, n in self.reports[self.settled :]) / max(last - settled, 1e-9),
            "host_gib": max(self.resident, default=0),
            "gpu_busy": sum(busy) / max(1, len(busy)) / 100,
        }


class TrainingMeter(Meter):
    """Takes its `result` at the last step, before the draft is exported."""

    def start(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self.left = total

    def say(self, message: str) -> None:
        """Such as that memory ran out, after which the figures would be of other work."""
        raise AssertionError(message)

    def advance(self, amount: int, note: str = "") -> None:
        super().advance(amount)
        self.left -= amount
        if not self.left:  # the loop has just read the last loss, so the device is done
            self.result = self.stop() | {"steps": len(self.reports), "tokens": sum(n for _, n in self.reports)}
            if torch.cuda.is_available():
                self.result["gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
