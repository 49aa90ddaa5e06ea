"""Takes rows out of a committed chunk of states, with no model. The other rows keep their bytes."""

from itertools import groupby
from typing import Any

import torch

from hs_assets.states import shards
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.store.tables import read_table
from hs_assets.store.tensors import bytes_of
from hs_assets.tokens.prefix_tree import path_to


def rewrite_states(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    """Write the segments that the other rows need, and return the new counts. A part that loses none is kept."""
    shard = shards.Shard(writer.artifact)
    fields = shard.fields(shards.codec_of(StateSpec(**old.facts["spec"])))
    stored = (entry for batch in read_table(writer.artifact, shards.INDEX) for entry in batch.to_pylist())
    index = [{"segment": number} | entry for number, entry in enumerate(stored) if entry["row"] not in rows]
    needed = {number for entry in index for number in path_to(entry["segment"], shard.segments["parent"])}
    # In format 1, a row that ran out of memory may have left its earlier samples in any part, outside the index.
    rewrite_every_part = any(drop["row"] in rows for drop in old.facts.get("drops", ()))
    segments: dict[int, dict[str, Any]] = {}
    for part, group in groupby(range(len(shard.segments)), lambda number: int(shard.segments["part"][number])):
        held = list(group)
        kept = [number for number in held if number in needed]
        entries = [dict(zip(shards.SEGMENT_COLUMNS, shard.segments[number].item(), strict=True)) for number in kept]
        if kept == held and not rewrite_every_part:
            writer.keep(old, shards.part_name(part))
        elif kept:
            lengths = [entry["tokens"] for entry in entries]
            tensors = {name: torch.empty(sum(lengths), *shape, dtype=dtype) for name, (dtype, shape) in fields.items()}
            shard.read_segments(kept, [bytes_of(tensor) for tensor in tensors.values()])
            for entry, place in zip(entries, shards.write_part(writer, part, lengths, tensors), strict=True):
                entry.update(place)
        segments.update(zip(kept, entries, strict=True))
    if shards.CALIBRATION in old.files:
        writer.keep(old, shards.CALIBRATION)
    return shards.write_index(writer, index, segments, shard.shares_prefixes)
