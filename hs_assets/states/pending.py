"""A chunk of states on its way into the store: each batch is encoded, written and checked, and then it commits."""

from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hs_assets.engines.capture import CaptureRequest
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

OUT_OF_MEMORY = "out of memory"


@dataclass
class Part:
    entries: list[dict[str, Any]]
    error: Tensor  # [layers + 1], summed over tokens


@dataclass
class PendingChunk:
    writer: Writer
    cleanup: ExitStack
    engine: str | None = None
    rows: int = 0
    drops: dict[int, str] = field(default_factory=dict)  # ids, by row
    probed: bool = False  # whether a batch that the check will look at is on its way
    parts: list[Future[Part]] = field(default_factory=list)
    calibration: Tensor | None = None
    check: Future[dict[str, float]] | None = None


@dataclass(frozen=True)
class PendingBatch:
    chunk: PendingChunk
    samples: list[StoredSample]
    probed: list[int]
    last: bool  # of its chunk

    def request(self) -> CaptureRequest:
        return CaptureRequest(
            [sample.input_ids for sample in self.samples], [sample.id for sample in self.samples], self.probed
        )


def encode_batch(batch: PendingBatch, codec: Codec, states: Tensor, count: int) -> tuple[Transfer, Transfer | None]:
    """What is to be stored, and what the capture check needs."""
    chunk = batch.chunk
    if states.shape != (count, codec.layers, codec.hidden):
        raise UserError(f"The engine returned states of shape {tuple(states.shape)} for {count} tokens.")
    if chunk.calibration is None:
        chunk.calibration = codec.calibrate(states)
    encoded = codec.encode(states, chunk.calibration)
    which = torch.zeros(count, dtype=torch.long, device=states.device)
    decoded = codec.decode(encoded, chunk.calibration.repeat(2, 1, 1, 1), which, torch.float32)
    bounds = np.cumsum([0, *(len(sample.input_ids) for sample in batch.samples)]).tolist()
    excerpts = {f"states {row}": excerpt(states[bounds[row] : bounds[row + 1]]) for row in batch.probed}
    excerpts |= {f"stored {row}": decoded[bounds[row + 1] - 1, -1].clone() for row in batch.probed}
    transfer = Transfer({**encoded, "error": _relative_error(states, decoded)})
    return transfer, Transfer(excerpts) if excerpts else None


@compiled_on_cuda
def _relative_error(states: Tensor, decoded: Tensor) -> Tensor:
    """[tokens, layers + 1]. It is not finite where the state is zero or not finite itself."""
    return (decoded - states.float()).norm(dim=-1) / states.float().norm(dim=-1)


def write_batch(writer: Writer, part: int, samples: list[StoredSample], transfer: Transfer, spec: StateSpec) -> Part:
    encoded = transfer.take()
    error = encoded.pop("error")
    if not error.isfinite().all():
        token, slot = (~error.isfinite()).nonzero()[0].tolist()
        sample = samples[np.searchsorted(np.cumsum([len(s.input_ids) for s in samples]), token, side="right")]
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
    part.result()  # a zero state has a message of its own
    taken, probes = transfer.take(), []
    for row in batch.probed:
        sample = batch.samples[row]
        probes.append(
            Probe(sample.id, sample.input_ids, taken[f"states {row}"], taken[f"stored {row}"], logprobs.get(row))
        )
    return check(probes)


def commit_chunk(chunk: PendingChunk, spec: StateSpec) -> Manifest:
    with chunk.cleanup:
        parts = [part.result() for part in chunk.parts]
        chunk.parts.clear()
        figures = chunk.check.result() if chunk.check else {}
        entries = [entry for part in parts for entry in part.entries]
        tokens = sum(entry["tokens"] for entry in entries)
        errors = (sum((part.error for part in parts), torch.zeros(spec.shape[0])) / max(tokens, 1)).tolist()
        for slot, error in enumerate(errors):
            if error > ERROR_BOUNDS[spec.codec]:
                raise UserError(
                    f"Codec {spec.codec} changed {layer_name(spec, slot)} by {error:.1%}, over its bound of "
                    f"{ERROR_BOUNDS[spec.codec]:.1%}, so the chunk was not committed. Set states.codec: bf16."
                )
        entries = [entry for entry in entries if entry["row"] not in chunk.drops]  # a row may have several samples
        shards.write_index(chunk.writer, entries)
        if chunk.calibration is not None:
            write_tensors(chunk.writer, shards.CALIBRATION, {"calibration": chunk.calibration})
        drops = [
            {"row": row, "reason": OUT_OF_MEMORY, "example": f"id {name:.80}"} for row, name in chunk.drops.items()
        ]
        facts = {**shards.counts(entries), "codec_error": errors, "drops": drops, "truncated": []}
        return chunk.writer.commit(**facts, engine=chunk.engine, capture_check=figures, spec=spec.model_dump())
