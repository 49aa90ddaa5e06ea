"""A stored chunk of states: safetensors parts, and an index that finds each sample with one ranged read."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from hs_assets.states.codec import Codec, Encoded
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.store.tables import read_table, write_table
from hs_assets.store.tensors import bytes_of, write_tensors
from hs_assets.tokens.chunks import StoredSample
from hs_assets.utils.device import upload

INDEX = "index.parquet"
CALIBRATION = "calibration.safetensors"
# The numeric columns of the index, which has one entry for each sample.
NUMBERS = np.dtype(
    [
        ("row", np.int32),
        ("split", np.float64),
        ("tokens", np.int32),
        ("answer_tokens", np.int32),
        ("part", np.int32),
        ("offset", np.int64),
        ("xxh3_64", np.uint64),
    ]
)
COLUMNS = list(NUMBERS.names or ())
SCHEMA = pa.schema([("id", pa.string()), *((name, pa.from_numpy_dtype(NUMBERS[name])) for name in COLUMNS)])


def codec_of(spec: StateSpec) -> Codec:
    return Codec(spec.codec, *spec.shape)


def part_name(part: int) -> str:
    return f"part-{part:05d}.safetensors"


def write_part(writer: Writer, part: int, samples: Sequence[StoredSample], encoded: Encoded) -> list[dict[str, Any]]:
    """Store the samples with their states, and return their rows of the index."""
    entries: list[dict[str, Any]] = []
    tensors = {}
    start = 0
    for number, sample in enumerate(samples):
        end = start + len(sample.input_ids)
        fields = {
            "input_ids": torch.tensor(sample.input_ids, dtype=torch.int32),
            "loss_mask": torch.tensor(sample.loss_mask, dtype=torch.int32),
            **{field: tensor[start:end] for field, tensor in encoded.items()},
        }
        checksum = xxhash.xxh3_64()
        for field, tensor in fields.items():
            checksum.update(bytes_of(tensor))
            tensors[f"{number}.{field}"] = tensor
        counts = {"tokens": end - start, "answer_tokens": int(sample.loss_mask.sum())}
        labels = {"id": sample.id, "row": sample.row, "split": sample.split}
        entries.append({**labels, **counts, "part": part, "xxh3_64": checksum.intdigest()})
        start = end
    starts = write_tensors(writer, part_name(part), tensors)
    return [{**entry, "offset": starts[f"{number}.input_ids"]} for number, entry in enumerate(entries)]


def write_index(writer: Writer, entries: list[dict[str, Any]]) -> None:
    write_table(writer, INDEX, SCHEMA, entries)


def counts(entries: list[dict[str, Any]]) -> dict[str, int]:
    """Return the numbers of rows, samples and tokens in these entries of an index, for the manifest."""
    rows = len({entry["row"] for entry in entries})
    tokens = sum(entry["tokens"] for entry in entries)
    return {"rows": rows, "samples": len(entries), "tokens": tokens}


class Shard:
    """One committed chunk of states."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self.folder = artifact.folder()

    def index(self) -> np.ndarray:
        """Return a record of NUMBERS for each sample."""
        batches = [
            np.rec.fromarrays([batch[name].to_numpy() for name in COLUMNS], dtype=NUMBERS)
            for batch in read_table(self.artifact, INDEX, COLUMNS)
        ]
        return np.concatenate([np.empty(0, NUMBERS), *batches])

    def ids(self) -> list[str]:
        """Return the conversation id of each sample."""
        return [name for batch in read_table(self.artifact, INDEX, ["id"]) for name in batch["id"].to_pylist()]

    def read_into(self, entry: np.void, buffers: list[Tensor]) -> None:
        """Fill the buffers with a sample's tensors, in the order stored, and check them."""
        name = part_name(entry["part"])
        views = [bytes_of(buffer) for buffer in buffers]
        try:
            complete = self.artifact.store.read_into(f"{self.folder}/{name}", int(entry["offset"]), views)
        except FileNotFoundError:
            raise self.artifact.handle_damage(name) from None
        checksum = xxhash.xxh3_64()
        for view in views:
            checksum.update(view)
        if not complete or checksum.intdigest() != int(entry["xxh3_64"]):
            raise self.artifact.handle_damage(name)


@functools.lru_cache(maxsize=1024)
def _calibration(shard: Shard) -> np.ndarray:
    return safetensors.torch.load(shard.artifact.read(CALIBRATION))["calibration"].numpy()


@dataclass(frozen=True)
class Batch:
    """Decoded samples, concatenated. Ids and masks stay on the host, where they decide which rows to compute."""

    lengths: np.ndarray
    input_ids: np.ndarray  # [tokens]
    loss_mask: np.ndarray  # [tokens]
    states: Tensor  # [tokens, layers + 1, hidden]


class EncodedBatch:
    """Samples as they are stored, read into one buffer for each tensor and sent to the device."""

    def __init__(self, codec: Codec, samples: Sequence[tuple[Shard, np.void]], device: torch.device) -> None:
        self._codec = codec
        self._lengths = np.array([entry["tokens"] for _, entry in samples], np.int64)
        total = int(self._lengths.sum())
        pinned = device.type == "cuda"
        self._ids, self._mask = torch.empty(2, total, dtype=torch.int32)
        host = {
            field: torch.empty(total, *shape, dtype=dtype, pin_memory=pinned)
            for field, (dtype, shape) in codec.fields.items()
        }
        pieces = [tensor.split(self._lengths.tolist()) for tensor in (self._ids, self._mask, *host.values())]
        reads = [(shard, entry, buffers) for (shard, entry), *buffers in zip(samples, *pieces, strict=True)]
        reads[0][0].artifact.store.each(lambda read: Shard.read_into(*read), reads)
        self._encoded = {field: tensor.to(device, non_blocking=True) for field, tensor in host.items()}
        # At least two, or the compiler would make a second decoder for batches from a single chunk.
        calibrations = [_calibration(shard) for shard, _ in [*samples, samples[-1]]]
        self._calibrations = upload(np.stack(calibrations), device)
        self._which = upload(np.arange(len(samples)).repeat(self._lengths), device)

    def tensors(self) -> list[Tensor]:
        """Return the tensors that it holds on the device."""
        return [*self._encoded.values(), self._calibrations, self._which]

    def decode(self, dtype: torch.dtype) -> Batch:
        states = self._codec.decode(self._encoded, self._calibrations, self._which, dtype)
        return Batch(self._lengths, self._ids.numpy(), self._mask.numpy().astype(bool), states)
