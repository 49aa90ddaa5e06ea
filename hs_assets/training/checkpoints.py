"""Checkpoints of one draft's training. They hold whole tensors, so any number of ranks can resume from one.

Only the leader touches the store. The last two are kept, so that a damaged one costs one interval.
"""

import time
from collections.abc import Iterable

import safetensors.torch
import torch
from torch import Tensor

from hs_assets.registry.versions import checkpoint_steps
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Damaged, Store
from hs_assets.store.tensors import write_tensors
from hs_assets.training.distributed import Ranks
from hs_assets.utils.progress import Progress

SHORTEST_INTERVAL = 30.0
COST_FACTOR = 50  # by default, spend at most a fiftieth of the time on saving


class Checkpoints:
    def __init__(self, store: Store, fingerprint: str, interval: float | None, ranks: Ranks, samples: str) -> None:
        """A checkpoint that was saved for other `samples` is passed over."""
        self._draft, self._samples = fingerprint, samples
        self._store, self._folder, self._interval, self._ranks = store, f"checkpoints/{fingerprint}", interval, ranks
        self._step = 0  # of the last one that is known to be sound
        self._schedule(0.0)

    @property
    def due(self) -> bool:
        return self._ranks.leads and time.monotonic() >= self._next

    def save(self, step: int, state: Iterable[tuple[str, Tensor]]) -> None:
        """`state` is taken a tensor at a time. No rank returns before it is committed."""
        began = time.monotonic()
        if self._ranks.leads:
            with Writer(self._at(step)) as writer:
                for key, tensor in state:
                    write_tensors(writer, f"{key}.safetensors", {key: tensor})
                writer.commit(step=step, samples=self._samples)
            for older in checkpoint_steps(self._store, self._draft):
                if older < step and older != self._step:
                    self._at(older).remove()
        for _ in () if self._ranks.leads else state:
            pass
        self._ranks.any(False)
        self._step = step
        self._schedule(time.monotonic() - began)

    def find(self, progress: Progress) -> int:
        """The steps taken before the newest sound checkpoint, which `fill` then reads. 0 if there is none."""
        steps = checkpoint_steps(self._store, self._draft) if self._ranks.leads else []
        sound = (step for step in steps if self._is_sound(step, progress))
        self._step = int(self._ranks.leaders(torch.tensor(next(sound, 0))))
        return self._step

    def fill(self, key: str, tensor: Tensor) -> Tensor:
        if self._ranks.leads:
            tensor.copy_(safetensors.torch.load(self._at(self._step).read(f"{key}.safetensors"))[key])
        return self._ranks.leaders(tensor)

    def clear(self) -> None:
        for step in checkpoint_steps(self._store, self._draft):
            self._at(step).remove()

    def _at(self, step: int) -> Artifact:
        return Artifact(self._store, f"{self._folder}/{step:09d}")

    def _is_sound(self, step: int, progress: Progress) -> bool:
        try:
            if (manifest := self._at(step).manifest()).facts["samples"] != self._samples:
                raise Damaged
            for name in manifest.files:
                self._at(step).open(name).close()
        except Damaged:
            progress.say(f"The checkpoint of step {step:,} is unfinished or damaged, or for other rows: passed over")
            self._at(step).remove()
            return False
        return True

    def _schedule(self, cost: float) -> None:
        wait = max(SHORTEST_INTERVAL, COST_FACTOR * cost) if self._interval is None else self._interval
        self._next = time.monotonic() + wait
