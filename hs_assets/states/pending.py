"""The steps that take a chunk of states into the store: encode, write and check each batch, and then commit."""

from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hs_assets.engines.capture import CaptureRequest, CaptureResult
from hs_assets.engines.capture_check import CaptureCheck, Probe, excerpt, layer_name
from hs_assets.states import shards
from hs_assets.states.codec import ERROR_BOUNDS, Codec
from hs_assets.states.plan import CapturePlan, TokenSequence
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.store.tensors import write_tensors
from hs_assets.utils.device import compiled_on_cuda, upload
from hs_assets.utils.errors import CheckFailed, UserError
from hs_assets.utils.transfer import Transfer

OUT_OF_MEMORY = "out of memory"  # a drop reason


@dataclass
class Part:
    """A batch that has been written, as one file of its chunk."""

    segments: dict[int, dict[str, Any]]  # its rows of the table of segments, by their numbers in the plan
    error: Tensor  # [layers + 1]: the codec's relative error, summed over tokens


@dataclass
class PendingChunk:
    """A chunk of states that is being written."""

    writer: Writer
    cleanup: ExitStack  # closes the writer
    plan: CapturePlan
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
    """Sequences of one chunk that go through the engine together."""

    chunk: PendingChunk
    sequences: list[TokenSequence]
    distinct_tokens: int  # with a segment that several of them share counted once
    probed: list[int]  # the indices of the sequences that the capture check looks at
    last: bool  # whether it ends its chunk

    @cached_property
    def tokens(self) -> int:
        return sum(len(sequence.input_ids) for sequence in self.sequences)

    def request(self) -> CaptureRequest:
        input_ids = [sequence.input_ids for sequence in self.sequences]
        return CaptureRequest(input_ids, [sequence.id for sequence in self.sequences], self.probed)


@dataclass(frozen=True)
class EncodedResult:
    """The states of a batch's new segments, on their way from the device to the host."""

    segments: list[int]
    sequence_ends: np.ndarray  # where each sequence's new tokens end
    stored: Transfer  # the codec's tensors, and each token's "error"
    excerpts: Transfer | None  # what the capture check needs, if the batch is probed
    logprobs: dict[int, dict[int, float]]


def encode_batch(batch: PendingBatch, codec: Codec, result: CaptureResult) -> EncodedResult:
    """Encode the states that the chunk lacks, measure the codec's error, and start the copies to the host."""
    chunk = batch.chunk
    states = result.states
    if states.shape != (batch.tokens, codec.layers, codec.hidden):
        raise UserError(f"The engine returned states of shape {tuple(states.shape)} for {batch.tokens} tokens.")
    bounds = np.cumsum([0, *(len(sequence.input_ids) for sequence in batch.sequences)]).tolist()
    excerpts = {f"states {row}": excerpt(states[bounds[row] : bounds[row + 1]]) for row in batch.probed}
    new_segments = chunk.plan.new_segments(batch.sequences)
    new_tokens = [sum(map(chunk.plan.length, segments)) for segments in new_segments]
    if sum(new_tokens) < batch.tokens:
        new_rows = [np.arange(end - count, end) for end, count in zip(bounds[1:], new_tokens, strict=True)]
        states = states[upload(np.concatenate(new_rows), states.device)]
    if chunk.calibration is None:
        chunk.calibration = codec.calibrate(states)
    encoded = codec.encode(states, chunk.calibration)
    # Two calibrations, as in training, or the compiler would make a second decoder for the size 1.
    calibration_ids = torch.zeros(len(states), dtype=torch.long, device=states.device)
    decoded = codec.decode(encoded, chunk.calibration.repeat(2, 1, 1, 1), calibration_ids, torch.float32)
    ends = np.cumsum(new_tokens)
    excerpts |= {f"stored {row}": decoded[ends[row] - 1, -1].clone() for row in batch.probed}
    stored = Transfer({**encoded, "error": _relative_error(states, decoded)})
    segments = list(chain.from_iterable(new_segments))
    return EncodedResult(segments, ends, stored, Transfer(excerpts) if excerpts else None, result.logprobs)


@compiled_on_cuda
def _relative_error(states: Tensor, decoded: Tensor) -> Tensor:
    """Return [tokens, layers + 1]. It is not finite where the state is zero or not finite itself."""
    return (decoded - states.float()).norm(dim=-1) / states.float().norm(dim=-1)


def write_batch(batch: PendingBatch, part: int, result: EncodedResult, spec: StateSpec) -> Part:
    """Wait for a batch's copy to the host, and write it. Raises CheckFailed if a state is zero or not finite."""
    encoded = result.stored.take()
    error = encoded.pop("error")
    if not error.isfinite().all():
        token, slot = (~error.isfinite()).nonzero()[0].tolist()
        sequence = batch.sequences[np.searchsorted(result.sequence_ends, token, side="right")]
        raise CheckFailed(
            f"The target gave a zero or non-finite state at {layer_name(spec, slot)} for conversation "
            f"{sequence.id!r:.80}, so its chunk was not committed. If it ran in float16, set target.dtype: bfloat16. "
            "If it ran in vLLM, try states.engine: torch."
        )
    plan = batch.chunk.plan
    tokens = {field: torch.from_numpy(array) for field, array in plan.token_fields(result.segments).items()}
    places = shards.write_part(batch.chunk.writer, part, list(map(plan.length, result.segments)), tokens | encoded)
    segments = {
        number: {"parent": plan.parent(number), "tokens": plan.length(number), **place}
        for number, place in zip(result.segments, places, strict=True)
    }
    return Part(segments, error.sum(0))


def check_batch(
    check: CaptureCheck,
    batch: PendingBatch,
    part: Future[Part],
    transfer: Transfer,
    logprobs: dict[int, dict[int, float]],
) -> dict[str, float]:
    """Run the capture check on the batch's probed sequences, and return its metrics."""
    part.result()  # the write has a clearer message for a zero state
    excerpts = transfer.take()
    probes = []
    for row in batch.probed:
        sequence = batch.sequences[row]
        states = excerpts[f"states {row}"]
        probes.append(Probe(sequence.id, sequence.input_ids, states, excerpts[f"stored {row}"], logprobs.get(row)))
    return check(probes)


def commit_chunk(chunk: PendingChunk, spec: StateSpec) -> Manifest:
    """Wait for the chunk's writes and its check, write its index, and publish its manifest."""
    with chunk.cleanup:
        parts = [part.result() for part in chunk.parts]
        chunk.parts.clear()
        check_metrics = chunk.check.result() if chunk.check else {}
        codec_errors = _checked_codec_errors(parts, spec)
        # A dropped row may have other samples, which were written before one of them ran out of memory.
        samples = [sample for sample in chunk.plan.index if sample["row"] not in chunk.drops]
        segments = {number: segment for part in parts for number, segment in part.segments.items()}
        counts = shards.write_index(chunk.writer, samples, segments, chunk.plan.shares_prefixes)
        if chunk.calibration is not None:
            write_tensors(chunk.writer, shards.CALIBRATION, {"calibration": chunk.calibration})
        drops = [
            {"row": row, "reason": OUT_OF_MEMORY, "example": f"id {name:.80}"} for row, name in chunk.drops.items()
        ]
        return chunk.writer.commit(
            **counts,
            codec_error=codec_errors,
            drops=drops,
            truncated=[],
            engine=chunk.engine,
            capture_check=check_metrics,
            spec=spec.model_dump(),
        )


def _checked_codec_errors(parts: list[Part], spec: StateSpec) -> list[float]:
    """Return the codec's mean relative error at each layer. Raises UserError if one is over the codec's bound."""
    tokens = sum(segment["tokens"] for part in parts for segment in part.segments.values())
    total = sum((part.error for part in parts), torch.zeros(spec.shape[0]))
    errors = (total / max(tokens, 1)).tolist()
    bound = ERROR_BOUNDS[spec.codec]
    finer_codec = "int8" if spec.codec == "int4" else "bf16"
    for slot, error in enumerate(errors):
        if error > bound:
            raise UserError(
                f"Codec {spec.codec} changed {layer_name(spec, slot)} by {error:.1%}, over its bound of "
                f"{bound:.1%}, so the chunk was not committed. Set states.codec: {finer_codec}."
            )
    return errors
