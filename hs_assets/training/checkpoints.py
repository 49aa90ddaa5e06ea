"""Saves and restores the checkpoints of one draft. They hold unsharded tensors, so any number of ranks can resume.

Only rank 0 touches the store. The last two checkpoints are kept, so a damaged one costs only one interval.
"""

import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import safetensors.torch
import torch
from torch import Tensor

from hs_assets.registry.versions import checkpoint_steps
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Damaged, Store
from hs_assets.store.tensors import write_tensors
from hs_assets.training.distributed import Ranks
from hs_assets.utils.progress import Progress

MIN_INTERVAL_SECONDS = 30.0
INTERVAL_PER_SAVE_SECOND = 50  # by default, at most a fiftieth of the time goes to saving
WRITER_THREADS = 16
STAGING_BYTES = 1 << 30  # of tensors that are copied to the host and not yet written. A larger one is written alone


class Checkpoints:
    """The checkpoints of the draft with this fingerprint. Every rank must call `save`, `find_latest` and `load`."""

    def __init__(self, store: Store, fingerprint: str, interval: float | None, ranks: Ranks, samples_hash: str) -> None:
        """A checkpoint that was saved with another `samples_hash` is not used."""
        self._store = store
        self._fingerprint = fingerprint
        self._interval = interval
        self._ranks = ranks
        self._samples_hash = samples_hash
        self._last_good_step = 0
        self._schedule_next(save_seconds=0.0)

    @property
    def due(self) -> bool:
        """Whether it is time to save. Rank 0 decides, so this is always false on the others."""
        return self._ranks.is_rank_zero and time.monotonic() >= self._next_save

    def save(self, step: int, state: Iterable[tuple[str, Tensor]]) -> None:
        """Save `state`, a few tensors at a time. No rank returns before the checkpoint is committed."""
        started = time.monotonic()
        if self._ranks.is_rank_zero:
            self._write(step, state)
        else:
            for _ in state:  # sharded tensors are gathered as `state` is read, which takes every rank
                pass
        self._ranks.barrier()
        self._last_good_step = step
        self._schedule_next(time.monotonic() - started)

    def find_latest(self, progress: Progress) -> int:
        """Select the newest usable checkpoint for `load`, and return its number of steps, or 0 if there is none."""
        steps = checkpoint_steps(self._store, self._fingerprint) if self._ranks.is_rank_zero else []
        latest = 0
        for step in steps:
            if self._is_usable(step):
                latest = step
                break
            progress.say(f"Skipping a checkpoint: step {step:,} is unfinished or damaged, or was saved for other rows")
            self._artifact(step).remove()
        self._last_good_step = int(self._ranks.broadcast(torch.tensor(latest)))
        return self._last_good_step

    def load(self, key: str, tensor: Tensor) -> Tensor:
        """Overwrite `tensor`, on every rank, with the one that was saved under `key`, and return it."""
        if self._ranks.is_rank_zero:
            data = self._artifact(self._last_good_step).read(f"{key}.safetensors")
            tensor.copy_(safetensors.torch.load(data)[key])
        return self._ranks.broadcast(tensor)

    def clear(self) -> None:
        """Delete all of the draft's checkpoints."""
        for step in checkpoint_steps(self._store, self._fingerprint):
            self._artifact(step).remove()

    def _write(self, step: int, state: Iterable[tuple[str, Tensor]]) -> None:
        """Commit a checkpoint, and delete all earlier ones except the last good one."""
        with Writer(self._artifact(step)) as writer:
            _write_concurrently(writer, state)
            writer.commit(step=step, samples=self._samples_hash)
        for older in checkpoint_steps(self._store, self._fingerprint):
            if older < step and older != self._last_good_step:
                self._artifact(older).remove()

    def _artifact(self, step: int) -> Artifact:
        return Artifact(self._store, paths.checkpoint(self._fingerprint, f"{step:09d}"))

    def _is_usable(self, step: int) -> bool:
        checkpoint = self._artifact(step)
        try:
            manifest = checkpoint.manifest()
            if manifest.facts["samples"] != self._samples_hash:
                return False
            if not self._store.is_local:  # checking an object would download it twice, and `load` checks it anyway
                return not checkpoint.damaged_files(manifest)
            for name in manifest.files:
                checkpoint.open(name).close()  # verifies its checksum
        except Damaged:
            return False
        return True

    def _schedule_next(self, save_seconds: float) -> None:
        interval = self._interval
        if interval is None:
            interval = max(MIN_INTERVAL_SECONDS, INTERVAL_PER_SAVE_SECOND * save_seconds)
        self._next_save = time.monotonic() + interval


def _write_concurrently(writer: Writer, state: Iterable[tuple[str, Tensor]]) -> None:
    """Write a file for each tensor. Most are too small to keep an object store's connections busy alone."""
    staged: deque[tuple[Future, int]] = deque()  # each write, with its bytes
    with ThreadPoolExecutor(WRITER_THREADS) as pool:
        for key, tensor in state:
            while staged and sum(size for _, size in staged) + tensor.nbytes > STAGING_BYTES:
                staged.popleft()[0].result()
            write = pool.submit(write_tensors, writer, f"{key}.safetensors", {key: tensor.detach().cpu()})
            staged.append((write, tensor.nbytes))
        for write, _ in staged:
            write.result()
