"""The steps that take a chunk of states into the store: encode, write and check each batch, and then commit."""

from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hs_assets.engines.capture import CaptureRequest, CaptureResult
from hs_assets.engines.capture_check import CaptureCheck, Probe, excerpt, layer_name
from hs_assets.states import shards
from hs_assets.states.codec import ERROR_BOUNDS, Codec
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.store.tensors import write_tensors
from hs_assets.tokens.chunks import StoredSample
from hs_assets.utils.device import compiled_on_cuda
from hs_assets.utils.errors import CheckFailed, UserError
from hs_assets.utils.transfer import Transfer

OUT_OF_MEMORY = "out of memory"  # a drop reason


@dataclass
class Part:
    """A batch that has been written, as one file of its chunk."""

    entries: list[dict[str, Any]]  # its rows of the chunk's index
    error: Tensor  # [layers + 1]: the codec's relative error, summed over tokens


@dataclass
class PendingChunk:
    """A chunk of states that is being written."""

    writer: Writer
    cleanup: ExitStack  # closes the writer
    engine: str | None = None
    rows: int = 0
    drops: dict[int, str] = field(default_factory=dict)  # the conversation id of each dropped row
    probed: bool = False  # whether a batch has been chosen for the capture check
    parts: list[Future[Part]] = field(default_factory=list)
    calibration: Tensor | None = None  # the codec's, from the first batch
    check: Future[dict[str, float]] | None = None

    def raise_if_check_failed(self) -> None:
        """Raise the capture check's error, if it has one by now. Does not wait."""
        if self.check and self.check.done():
            self.check.result()


@dataclass(frozen=True)
class PendingBatch:
    """Samples of one chunk that go through the engine together."""

    chunk: PendingChunk
    samples: list[StoredSample]
    probed: list[int]  # the indices of the samples that the capture check looks at
    last: bool  # whether it ends its chunk

    @cached_property
    def tokens(self) -> int:
        return sum(len(sample.input_ids) for sample in self.samples)

    def request(self) -> CaptureRequest:
        input_ids = [sample.input_ids for sample in self.samples]
        return CaptureRequest(input_ids, [sample.id for sample in self.samples], self.probed)


@dataclass(frozen=True)
class EncodedResult:
    """A batch's states on their way from the device to the host."""

    stored: Transfer  # the codec's tensors, and each token's "error"
    excerpts: Transfer | None  # what the capture check needs, if the batch is probed
    logprobs: dict[int, dict[int, float]]


def encode_batch(batch: PendingBatch, codec: Codec, result: CaptureResult) -> EncodedResult:
    """Encode the states on their device, measure the codec's error, and start the copies to the host."""
    chunk = batch.chunk
    states = result.states
    if states.shape != (batch.tokens, codec.layers, codec.hidden):
        raise UserError(f"The engine returned states of shape {tuple(states.shape)} for {batch.tokens} tokens.")
    if chunk.calibration is None:
        chunk.calibration = codec.calibrate(states)
    encoded = codec.encode(states, chunk.calibration)
    # Two calibrations, as in training, or the compiler would make a second decoder for the size 1.
    calibration_ids = torch.zeros(batch.tokens, dtype=torch.long, device=states.device)
    decoded = codec.decode(encoded, chunk.calibration.repeat(2, 1, 1, 1), calibration_ids, torch.float32)
    bounds = np.cumsum([0, *(len(sample.input_ids) for sample in batch.samples)]).tolist()
    excerpts = {f"states {row}": excerpt(states[bounds[row] : bounds[row + 1]]) for row in batch.probed}
    excerpts |= {f"stored {row}": decoded[bounds[row + 1] - 1, -1].clone() for row in batch.probed}
    stored = Transfer({**encoded, "error": _relative_error(states, decoded)})
    return EncodedResult(stored, Transfer(excerpts) if excerpts else None, result.logprobs)


@compiled_on_cuda
def _relative_error(states: Tensor, decoded: Tensor) -> Tensor:
    """Return [tokens, layers + 1]. It is not finite where the state is zero or not finite itself."""
    return (decoded - states.float()).norm(dim=-1) / states.float().norm(dim=-1)


def write_batch(writer: Writer, part: int, samples: list[StoredSample], transfer: Transfer, spec: StateSpec) -> Part:
    """Wait for a batch's copy to the host, and write it. Raises CheckFailed if a state is zero or not finite."""
    encoded = transfer.take()
    error = encoded.pop("error")
    if not error.isfinite().all():
        token, slot = (~error.isfinite()).nonzero()[0].tolist()
        ends = np.cumsum([len(sample.input_ids) for sample in samples])
        sample = samples[np.searchsorted(ends, token, side="right")]
        raise CheckFailed(
            f"The target gave a zero or non-finite state at {layer_name(spec, slot)} for conversation "
            f"{sample.id!r:.80}, so its chunk was not committed. If it ran in float16, set target.dtype: bfloat16. "
            "If it ran in vLLM, try states.engine: torch."
        )
    return Part(shards.write_part(writer, part, samples, encoded), error.sum(0))


def check_batch(
    check: CaptureCheck,
    batch: PendingBatch,
    part: Future[Part],
    transfer: Transfer,
    logprobs: dict[int, dict[int, float]],
) -> dict[str, float]:
    """Run the capture check on the batch's probed samples, and return its metrics."""
    part.result()  # the write has a clearer message for a zero state
    excerpts = transfer.take()
    probes = []
    for row in batch.probed:
        sample = batch.samples[row]
        probes.append(
            Probe(sample.id, sample.input_ids, excerpts[f"states {row}"], excerpts[f"stored {row}"], logprobs.get(row))
        )
    return check(probes)


def commit_chunk(chunk: PendingChunk, spec: StateSpec) -> Manifest:
    """Wait for the chunk's writes and its check, write its index, and publish its manifest."""
    with chunk.cleanup:
        parts = [part.result() for part in chunk.parts]
        chunk.parts.clear()
        check_metrics = chunk.check.result() if chunk.check else {}
        codec_errors = _checked_codec_errors(parts, spec)
        # A dropped row may have other samples, which were written before one of them ran out of memory.
        entries = [entry for part in parts for entry in part.entries if entry["row"] not in chunk.drops]
        shards.write_index(chunk.writer, entries)
        if chunk.calibration is not None:
            write_tensors(chunk.writer, shards.CALIBRATION, {"calibration": chunk.calibration})
        drops = [
            {"row": row, "reason": OUT_OF_MEMORY, "example": f"id {name:.80}"} for row, name in chunk.drops.items()
        ]
        return chunk.writer.commit(
            **shards.counts(entries),
            codec_error=codec_errors,
            drops=drops,
            truncated=[],
            engine=chunk.engine,
            capture_check=check_metrics,
            spec=spec.model_dump(),
        )


def _checked_codec_errors(parts: list[Part], spec: StateSpec) -> list[float]:
    """Return the codec's mean relative error at each layer. Raises UserError if one is over the codec's bound."""
    tokens = sum(entry["tokens"] for part in parts for entry in part.entries)
    total = sum((part.error for part in parts), torch.zeros(spec.shape[0]))
    errors = (total / max(tokens, 1)).tolist()
    bound = ERROR_BOUNDS[spec.codec]
    for slot, error in enumerate(errors):
        if error > bound:
            raise UserError(
                f"Codec {spec.codec} changed {layer_name(spec, slot)} by {error:.1%}, over its bound of "
                f"{bound:.1%}, so the chunk was not committed. Set states.codec: bf16."
            )
    return errors
