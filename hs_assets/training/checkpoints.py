"""Checkpoints of one draft's training. Only the newest is kept."""

import time

import safetensors.torch
import torch
from torch import Tensor

from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
from hs_assets.store.tensors import write_tensors

SHORTEST_INTERVAL = 30.0
COST_FACTOR = 50  # by default, spend at most a fiftieth of the time on saving


class Checkpoints:
    def __init__(self, store: Store, fingerprint: str, interval: float | None) -> None:
        self._store, self._folder, self._interval = store, f"checkpoints/{fingerprint}", interval
        self._schedule(0.0)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, state: dict[str, Tensor], losses: list[float]) -> None:
        began, name = time.monotonic(), f"{len(losses):09d}"
        with Writer(Artifact(self._store, f"{self._folder}/{name}")) as writer:
            for key, tensor in {**state, "losses": torch.tensor(losses)}.items():  # one in host memory at a time
                write_tensors(writer, f"{key}.safetensors", {key: tensor})
            writer.commit(step=len(losses))
        for older in self._store.names(self._folder):
            if older < name:
                self._store.delete(f"{self._folder}/{older}")
        self._schedule(time.monotonic() - began)

    def load(self, device: torch.device) -> tuple[dict[str, Tensor], list[float]] | None:
        """The newest checkpoint's state, and the loss of each step before it."""
        for name in reversed(self._store.names(self._folder)):
            artifact = Artifact(self._store, f"{self._folder}/{name}")
            if manifest := artifact.committed():
                files = (safetensors.torch.load(artifact.read(file)) for file in manifest.files)
                state = {key: tensor.to(device) for file in files for key, tensor in file.items()}
                return state, state.pop("losses").tolist()
        return None

    def clear(self) -> None:
        self._store.delete(self._folder)

    def _schedule(self, cost: float) -> None:
        wait = max(SHORTEST_INTERVAL, COST_FACTOR * cost) if self._interval is None else self._interval
        self._next = time.monotonic() + wait
