"""An engine that takes its states from a ModelOpt dump.

A dump does not say which layers it holds, and its writers disagree on their numbers and on the final norm.
So the target runs on the first tokens of every file, and each of its states is identified by the layer it equals.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from hs_assets.conversations.conversation import InvalidRow
from hs_assets.conversations.readers.modelopt import DumpedSample, dump_id, read_dump
from hs_assets.conversations.source import Source
from hs_assets.engines.capture import CaptureRequest, CaptureResult
from hs_assets.engines.capture_check import LAYER_BOUND, CaptureCheck
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.store.specs import StateSpec
from hs_assets.target.model import decoder_of, load_model
from hs_assets.target.pin import Target
from hs_assets.target.reference import find_decoder
from hs_assets.utils.errors import CheckFailed
from hs_assets.utils.memory import free_memory

COMPARED_TOKENS = 32  # that are compared, from the start of each file
ADVICE = "Set target.model to the model that made the dump, or point the dataset at the conversations instead."


class DumpEngine:
    """A capture engine that reads states from files. The source chooses it, so it is not in the table of engines."""

    name = "dump"
    token_bytes = 0

    def __init__(self, model: Any, spec: StateSpec, fs: Any, names: Iterable[str], check: CaptureCheck | None) -> None:
        """`model` is the target's decoder."""
        self.check = check
        self._spec = spec
        self._files = _DumpFiles(fs, names)
        self._model = model
        self._forward = TorchForward(model, list(range(spec.num_layers)))
        self.batch_tokens = min(16384, 2**27 // (spec.shape[0] * spec.shape[1]))

    @classmethod
    def load(cls, target: Target, spec: StateSpec, source: Source) -> "DumpEngine":
        fs, names = source.files()
        return cls(decoder_of(load_model(target, spec.dtype)), spec, fs, names, CaptureCheck(target, spec, ADVICE))

    def stream(self, requests: Iterable[CaptureRequest], held_tokens: int) -> Generator[CaptureResult, None, None]:
        step = max(1, self._forward.batch_tokens // COMPARED_TOKENS)
        for request in requests:
            states: list[Tensor] = []
            for start in range(0, len(request.samples), step):
                samples = request.samples[start : start + step]
                ids = request.ids[start : start + step]
                prefixes = [sample[:COMPARED_TOKENS] for sample in samples]
                expected = self._forward(prefixes).split(list(map(len, prefixes)))
                states += map(self._states, samples, ids, expected)
            yield CaptureResult(torch.cat(states))

    def close(self) -> None:
        vars(self).pop("_model", None)
        vars(self).pop("_forward", None)
        free_memory()

    @torch.no_grad()
    def _states(self, sample: np.ndarray, given_id: str, expected: Tensor) -> Tensor:
        """Return the sample's states from its file. `expected` is every state of the target for its first tokens."""
        file = self._files.find(given_id, sample)
        if file is None:  # it left the source after its chunk was committed
            return self._forward([sample])[:, [*self._spec.layers, -1]]
        name, dumped = file
        if dumped.last.shape[1] != self._spec.hidden_size:
            sizes = f"{dumped.last.shape[1]} wide, and the target's are {self._spec.hidden_size}"
            raise CheckFailed(f"The states in {name} are {sizes}. {ADVICE}")
        stored = torch.cat([dumped.auxiliary[: len(sample)], dumped.last[: len(sample), None]], 1).to(expected.device)
        found = _identify(stored, expected)
        if found[-1] is None and len(sample) > COMPARED_TOKENS:  # some RoPEs depend on the length of the whole
            found = _identify(stored, self._forward([sample])[: len(expected)])
        top = self._spec.num_layers - 1
        self._require_layers(name, found)
        states = stored[:, [*map(found.index, self._spec.layers), -1]].to(expected.dtype)
        if found[-1] == top:  # the file holds the last state before the final norm
            norm = find_decoder(self._model, top + 1)[2]
            states[:, -1] = norm(states[:, -1].to(next(norm.parameters(), states).device))
        return states

    def _require_layers(self, name: str, found: list[int | None]) -> None:
        """Raise CheckFailed unless the file holds the recipe's layers, and the last state before or after the norm."""
        top = self._spec.num_layers - 1
        if found[-1] not in (top, top + 1):
            what = "no state of the target" if found[-1] is None else f"the output of layer {found[-1]}, not of {top}"
            raise CheckFailed(f"The capture check failed: the last state in {name} is {what}. {ADVICE}")
        if not set(self._spec.layers) <= set(found):
            layers = sorted({layer for layer in found[:-1] if layer is not None and layer <= top})
            raise CheckFailed(
                f"The capture check failed: the recipe asks for layers {self._spec.layers}, but the states in {name} "
                f"equal layers {layers}. ModelOpt's vLLM script stores each one layer early. "
                + (f"To train on them as they are, set states.layers: {layers}." if layers else ADVICE)
            )


def _identify(stored: Tensor, expected: Tensor) -> list[int | None]:
    """Return the layer that each of a file's states equals, or None. The id after the top layer is the final norm."""
    actual = stored[: len(expected)].float()
    expected = expected.float()
    # The median, because rounding sends the odd token to another expert.
    errors = (torch.cdist(actual, expected) / expected.norm(dim=-1)[:, None]).median(0).values.min(1)
    pairs = zip(errors.indices.tolist(), errors.values.tolist(), strict=True)
    return [layer if error <= LAYER_BOUND else None for layer, error in pairs]


class _DumpFiles:
    """Finds the file that holds a sample: by its name or else, as after a renaming, by its tokens."""

    def __init__(self, fs: Any, names: Iterable[str]) -> None:
        self._fs = fs
        self._names = list(names)
        self._by_id: dict[str, list[str]] = {}
        for name in self._names:
            self._by_id.setdefault(dump_id(name), []).append(name)

    def find(self, given_id: str, sample: np.ndarray) -> tuple[str, DumpedSample] | None:
        if found := self._first_match(self._by_id.get(given_id, []), sample):
            return found
        return self._first_match(self._by_tokens.get(_prefix_hash(sample), []), sample)

    @cached_property
    def _by_tokens(self) -> dict[int, list[str]]:
        """Return the files by the hashes of their first 1, 2, 4, ... tokens, since a sample may be truncated."""
        index: dict[int, list[str]] = {}
        for name, dumped in self._read(self._names):
            ids = dumped.input_ids.numpy()
            for power in range(len(ids).bit_length()):
                index.setdefault(_prefix_hash(ids[: 1 << power]), []).append(name)
        return index

    def _first_match(self, names: list[str], sample: np.ndarray) -> tuple[str, DumpedSample] | None:
        for name, dumped in self._read(names):
            if np.array_equal(dumped.input_ids[: len(sample)].numpy(), sample):
                return name, dumped
        return None

    def _read(self, names: list[str]) -> Iterator[tuple[str, DumpedSample]]:
        for name in names:
            with suppress(InvalidRow):  # ingest has counted it
                yield name, read_dump(self._fs, name)


def _prefix_hash(ids: np.ndarray) -> int:
    """Return the hash of the longest prefix whose length is a power of two."""
    return xxhash.xxh3_64_intdigest(ids[: 1 << (len(ids).bit_length() - 1)].astype(np.int64).tobytes())
