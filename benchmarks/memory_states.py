"""States that many trainings share. Each layer lies apart, so that a training reads only the layers that it needs."""

import time
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hs_assets.engines.torch.capture import TorchForward
from hs_assets.states.codec import Codec
from hs_assets.states.shards import Batch
from hs_assets.training.loader import PREFETCH_BATCHES, Loader, prefetch
from hs_assets.utils.device import upload

CAPTURED_TOGETHER = 48  # samples
Tokens = tuple[np.ndarray, np.ndarray]  # a sample's ids and its loss mask


def write_part(file: Path, samples: Sequence[Tokens], forward: TorchForward) -> None:
    """Capture the samples and save their states in int8. The file appears last, so that readers can wait for it."""
    calibration = None
    pieces = []
    for start in range(0, len(samples), CAPTURED_TOGETHER):
        states = forward([ids for ids, _ in samples[start : start + CAPTURED_TOGETHER]])
        codec = Codec("int8", *states.shape[1:])
        calibration = codec.calibrate(states) if calibration is None else calibration
        encoded = codec.encode(states, calibration)
        pieces.append(torch.cat([encoded["scales"].view(torch.int8), encoded["codes"].flatten(2)], 2))
    assert calibration is not None
    np.save(file.with_suffix(".npy"), torch.cat([piece.transpose(0, 1) for piece in pieces], 1).cpu().numpy())
    ids, masks = map(np.concatenate, zip(*samples, strict=True))
    bounds = np.cumsum([0, *(len(ids) for ids, _ in samples)])
    unfinished = file.with_suffix(".unfinished.npz")
    np.savez(unfinished, ids=ids.astype(np.int32), masks=masks > 0, bounds=bounds, calibration=calibration.cpu())
    unfinished.rename(file)


class MemoryStates:
    """Reads some layers of the samples of several parts. It waits until the parts have been written."""

    def __init__(self, files: list[Path], layer_places: list[int]) -> None:
        while not all(file.exists() for file in files):
            time.sleep(0.5)
        self._places = [*layer_places, -1]
        self._parts = [dict(np.load(file)) for file in files]
        self._codes = [np.asarray(np.load(file.with_suffix(".npy"), mmap_mode="r")) for file in files]
        self._calibrations = np.stack([part["calibration"][:, self._places] for part in self._parts * 2])
        self._samples = [
            (number, slice(start, end))
            for number, part in enumerate(self._parts)
            for start, end in zip(part["bounds"][:-1], part["bounds"][1:], strict=True)
        ]
        self.lengths = np.array([rows.stop - rows.start for _, rows in self._samples])

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype, codec_name: str = "int8"
    ) -> Generator[Batch, None, None]:
        """Yield a batch for each array of sample numbers, with the rounding error of the codec that is named."""
        calibrations = upload(self._calibrations, device)
        codec = Codec("int8", *calibrations.shape[2:])
        groups = codec.fields["scales"][1][1]

        def gather(samples: np.ndarray) -> tuple[np.ndarray, Tensor]:
            shape = (len(self._places), int(self.lengths[samples].sum()), self._codes[0].shape[2])
            host = torch.empty(shape, dtype=torch.int8, pin_memory=device.type == "cuda")
            chosen = [self._samples[sample] for sample in samples]
            for place, destination in zip(self._places, host.numpy(), strict=True):
                np.concatenate([self._codes[part][place, rows] for part, rows in chosen], out=destination)
            return samples, host

        for samples, host in prefetch(gather, batches, threads=1, capacity=PREFETCH_BATCHES):
            chosen = [self._samples[sample] for sample in samples]
            stored = host.to(device, non_blocking=True).transpose(0, 1)
            encoded = {
                "scales": stored[..., : 2 * groups].contiguous().view(torch.float16),
                "codes": stored[..., 2 * groups :].contiguous().unflatten(2, (groups, -1)),
            }
            which = upload(np.repeat([part for part, _ in chosen], self.lengths[samples]), device)
            states = codec.decode(encoded, calibrations, which, dtype)
            if codec_name != codec.name:
                other = Codec(codec_name, codec.layers, codec.hidden)
                rounded = other.encode(states, calibrations[chosen[0][0]].clone())
                states = other.decode(rounded, calibrations, torch.full_like(which, chosen[0][0]), dtype)
            ids, masks = (np.concatenate([self._parts[n][key][rows] for n, rows in chosen]) for key in ("ids", "masks"))
            yield Batch(self.lengths[samples], ids, masks, states)


class MemoryLoader(Loader):
    """Gives the trainer shared states."""

    def __init__(self, indexes: list[np.ndarray], states: MemoryStates, codec_name: str) -> None:
        super().__init__(indexes, [None] * len(indexes))
        self._states = states
        self._codec_name = codec_name

    def read(
        self, batches: Iterable[np.ndarray], device: torch.device, dtype: torch.dtype
    ) -> Generator[Batch, None, None]:
        return self._states.read(batches, device, dtype, self._codec_name)
