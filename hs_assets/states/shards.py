"""A stored chunk of states: safetensors parts, and an index that finds each sample. docs/storage.md gives the format.

A part holds segments, each of which one ranged read fetches. In format 1, each sample is one segment. A chunk whose
samples share prefixes has format 2, in which a sample is a path in a tree of segments.
"""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
import xxhash
from cachetools import LRUCache
from torch import Tensor

from hs_assets.states.codec import Codec
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.store.tables import open_parquet, write_table
from hs_assets.store.tensors import bytes_of, write_tensors
from hs_assets.tokens.prefix_tree import ANSWER_BOUNDS, ROOT, SharedPrefixes, mark_answers
from hs_assets.utils.device import upload

INDEX = "index.parquet"
SEGMENTS = "segments.parquet"  # only in format 2
CALIBRATION = "calibration.safetensors"
SHARED_FORMAT = 2

SAMPLE_COLUMNS = {"row": np.int32, "split": np.float64, "tokens": np.int32, "answer_tokens": np.int32}
PLACE_COLUMNS = {"part": np.int32, "offset": np.int64, "xxh3_64": np.uint64}
SEGMENT_COLUMNS = {"parent": np.int32, "tokens": np.int32, **PLACE_COLUMNS}


def codec_of(spec: StateSpec) -> Codec:
    return Codec(spec.codec, *spec.shape)


def part_name(part: int) -> str:
    return f"part-{part:05d}.safetensors"


def write_part(writer: Writer, part: int, lengths: list[int], fields: dict[str, Tensor]) -> list[dict[str, Any]]:
    """Store segments of these lengths, whose tensors are concatenated in `fields`. Return each one's PLACE_COLUMNS."""
    tensors: dict[str, Tensor] = {}
    checksums = []
    for number, pieces in enumerate(zip(*(tensor.split(lengths) for tensor in fields.values()), strict=True)):
        tensors |= {f"{number}.{field}": piece for field, piece in zip(fields, pieces, strict=True)}
        checksums.append(_checksum([bytes_of(piece) for piece in pieces]))
    starts = write_tensors(writer, part_name(part), tensors)
    return [
        {"part": part, "offset": starts[f"{number}.input_ids"], "xxh3_64": checksum}
        for number, checksum in enumerate(checksums)
    ]


def write_index(
    writer: Writer, samples: list[dict[str, Any]], segments: dict[int, dict[str, Any]], shares_prefixes: bool
) -> dict[str, int]:
    """Write the tables that find the samples, and return the counts that belong in the manifest.

    `segments` is in the order stored. A sample's `segment` and a segment's `parent` are keys of it.
    """
    if shares_prefixes:
        writer.format = SHARED_FORMAT
        numbers = {ROOT: ROOT} | {key: number for number, key in enumerate(segments)}
        renumbered = (segment | {"parent": numbers[segment["parent"]]} for segment in segments.values())
        write_table(writer, SEGMENTS, pa.schema(_arrow_types(SEGMENT_COLUMNS)), renumbered)
        columns = {"segment": pa.int32(), "answers": ANSWER_BOUNDS}
        index = [sample | {"segment": numbers[sample["segment"]]} for sample in samples]
    else:
        columns = _arrow_types(PLACE_COLUMNS)
        index = [sample | segments[sample["segment"]] for sample in samples]
    write_table(writer, INDEX, pa.schema({"id": pa.string(), **_arrow_types(SAMPLE_COLUMNS), **columns}), index)
    return {
        "rows": len({sample["row"] for sample in samples}),
        "samples": len(samples),
        "tokens": sum(sample["tokens"] for sample in samples),
        "distinct_tokens": sum(segment["tokens"] for segment in segments.values()),
    }


def _arrow_types(columns: dict[str, Any]) -> dict[str, pa.DataType]:
    return {name: pa.from_numpy_dtype(dtype) for name, dtype in columns.items()}


def _checksum(views: list[memoryview]) -> int:
    checksum = xxhash.xxh3_64()
    for view in views:
        checksum.update(view)
    return checksum.intdigest()


class SegmentCache:
    """The shared segments that were read last, up to a number of bytes. Several threads may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._segments: LRUCache = LRUCache(max_bytes, getsizeof=lambda arrays: sum(map(len, arrays)))
        self._lock = threading.Lock()

    def fill(self, key: tuple[str, int], views: list[memoryview]) -> bool:
        """Copy a segment into the views, and return whether it was there."""
        with self._lock:
            arrays = self._segments.get(key)
        if arrays is None:
            return False
        for view, array in zip(views, arrays, strict=True):
            np.copyto(np.asarray(view), array)  # unlike a memoryview's copy, it lets other threads run
        return True

    def add(self, key: tuple[str, int], views: list[memoryview]) -> None:
        """Keep a copy of a segment, unless it is larger than the cache."""
        if sum(map(len, views)) <= self._segments.maxsize:
            arrays = [np.asarray(view).copy() for view in views]
            with self._lock:
                self._segments[key] = arrays


class Shard:
    """One committed chunk of states."""

    def __init__(self, artifact: Artifact) -> None:
        manifest = artifact.manifest()
        self.artifact = artifact
        self.folder = f"{artifact.path}/{manifest.writer}"
        self.shares_prefixes = manifest.format == SHARED_FORMAT
        self.prefixes: SharedPrefixes | None = None
        if self.shares_prefixes:
            index = self._read_columns(INDEX, [*SAMPLE_COLUMNS, "segment", "answers"])
            self.segments = _records(self._read_columns(SEGMENTS, [*SEGMENT_COLUMNS]), SEGMENT_COLUMNS)
            self.prefixes = SharedPrefixes(self.segments["parent"], index["segment"].to_numpy(), index["answers"])
        else:
            index = self._read_columns(INDEX, [*SAMPLE_COLUMNS, *PLACE_COLUMNS])
            self.segments = _records(index | {"parent": np.full(len(index["row"]), ROOT)}, SEGMENT_COLUMNS)
        self._index = _records(index | {"sample": np.arange(len(index["row"]))}, SAMPLE_COLUMNS | {"sample": np.int32})

    def index(self) -> np.ndarray:
        """Return a record for each sample, with its SAMPLE_COLUMNS and its number in the chunk, `sample`."""
        return self._index

    def ids(self) -> list[str]:
        """Return the conversation id of each sample."""
        return self._read_columns(INDEX, ["id"])["id"].to_pylist()

    def fields(self, codec: Codec) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """Return the dtype of each tensor of a segment and its shape for one token, in the order stored."""
        names = ["input_ids"] if self.shares_prefixes else ["input_ids", "loss_mask"]
        return dict.fromkeys(names, (torch.int32, ())) | codec.fields

    def read_into(self, entry: np.void, buffers: list[Tensor], cache: SegmentCache | None = None) -> None:
        """Fill the buffers with a sample's ids, its mask and the codec's tensors, and check them."""
        sample = int(entry["sample"])
        if not self.prefixes:
            self.read_segments([sample], [bytes_of(buffer) for buffer in buffers])
            return
        input_ids, loss_mask, *encoded = buffers
        mark_answers(loss_mask.zero_().numpy(), self.prefixes.answer_bounds(sample))
        self.read_segments(self.prefixes.path(sample), [bytes_of(buffer) for buffer in (input_ids, *encoded)], cache)

    def read_segments(self, numbers: list[int], buffers: list[memoryview], cache: SegmentCache | None = None) -> None:
        """Fill a buffer for each of `fields` with these segments, concatenated, and check them."""
        bounds = np.cumsum([0, *self.segments["tokens"][numbers]]).tolist()
        token_bytes = [len(buffer) // bounds[-1] for buffer in buffers]
        missing = {}
        for number, start, end in zip(numbers, bounds, bounds[1:], strict=False):
            views = [buffer[start * size : end * size] for buffer, size in zip(buffers, token_bytes, strict=True)]
            if not (cache and cache.fill((self.folder, number), views)):
                missing[number] = views
        for run in self._adjacent_runs(list(missing), sum(token_bytes)):
            self._read_run({number: missing[number] for number in run})
        if cache and self.prefixes:
            for number, views in missing.items():
                if self.prefixes.before_branch[number]:
                    cache.add((self.folder, number), views)

    def _adjacent_runs(self, numbers: list[int], token_bytes: int) -> list[list[int]]:
        """Group segments into runs that follow each other in one part."""
        runs: list[list[int]] = []
        end_of_run = None
        for number in numbers:
            _, tokens, part, offset, _ = self.segments[number].item()
            if (part, offset) != end_of_run:
                runs.append([])
            runs[-1].append(number)
            end_of_run = (part, offset + tokens * token_bytes)
        return runs

    def _read_run(self, views_by_segment: dict[int, list[memoryview]]) -> None:
        """Fill the views of adjacent segments with one ranged read, and check each segment."""
        entries = self.segments[list(views_by_segment)]
        name = part_name(entries["part"][0])
        views = [view for segment_views in views_by_segment.values() for view in segment_views]
        try:
            complete = self.artifact.store.read_into(f"{self.folder}/{name}", int(entries["offset"][0]), views)
        except FileNotFoundError:
            raise self.artifact.handle_damage(name) from None
        if not complete or list(map(_checksum, views_by_segment.values())) != entries["xxh3_64"].tolist():
            raise self.artifact.handle_damage(name)

    def _read_columns(self, name: str, columns: list[str]) -> dict[str, pa.Array]:
        with self.artifact.open(name) as stream:
            table = open_parquet(stream).read(columns, use_threads=False)
        return {column: table[column].combine_chunks() for column in columns}


def _records(arrays: dict[str, Any], columns: dict[str, Any]) -> np.ndarray:
    """Return these columns as one structured array."""
    records = np.empty(len(arrays["tokens"]), list(columns.items()))
    for name in columns:
        records[name] = arrays[name]
    return records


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

    def __init__(
        self,
        codec: Codec,
        samples: Sequence[tuple[Shard, np.void]],
        device: torch.device,
        columns: list[int] | None = None,
        cache: SegmentCache | None = None,
    ) -> None:
        """`columns` picks some of each token's stored states, for a draft that reads fewer layers."""
        self._columns = columns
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
        reads = [(shard, entry, buffers, cache) for (shard, entry), *buffers in zip(samples, *pieces, strict=True)]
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
        if self._columns:
            states = torch.stack([states[:, column] for column in self._columns], 1)
        return Batch(self._lengths, self._ids.numpy(), self._mask.numpy().astype(bool), states)
