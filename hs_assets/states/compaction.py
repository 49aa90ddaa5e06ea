"""Takes rows out of a committed chunk of states, with no model. The other rows keep their bytes."""

from itertools import groupby
from typing import Any

import torch

from hs_assets.states import shards
from hs_assets.states.codec import Codec
from hs_assets.store.artifacts import Manifest, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.tokens import chunks as tokens


def rewrite_states(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    """Write the states of all other rows. A part that holds none of the rows is kept as it is."""
    shard = shards.Shard(writer.artifact)
    codec = shards.codec_of(StateSpec(**old.facts["spec"]))
    # A row that ran out of memory may have left its earlier samples in any part, outside the index.
    rewrite_every_part = any(drop["row"] in rows for drop in old.facts.get("drops", ()))
    index: list[dict[str, Any]] = []
    for part, group in groupby(zip(shard.index(), shard.ids(), strict=True), lambda pair: int(pair[0]["part"])):
        held = list(group)
        kept = [(entry, row_id) for entry, row_id in held if entry["row"] not in rows]
        if len(kept) == len(held) and not rewrite_every_part:
            writer.keep(old, shards.part_name(part))
            index += [{"id": row_id, **dict(zip(shards.COLUMNS, entry.item(), strict=True))} for entry, row_id in kept]
        elif kept:
            index += shards.write_part(writer, part, *_read_encoded(shard, codec, kept))
    shards.write_index(writer, index)
    if shards.CALIBRATION in old.files:
        writer.keep(old, shards.CALIBRATION)
    return shards.counts(index)


def _read_encoded(
    shard: shards.Shard, codec: Codec, entries: list[tuple[Any, Any]]
) -> tuple[list[tokens.StoredSample], dict[str, Any]]:
    """Return the samples for these pairs of an index entry and a row id, and their states, still encoded."""
    lengths = [int(entry["tokens"]) for entry, _ in entries]
    ids, mask = torch.empty(2, sum(lengths), dtype=torch.int32)
    encoded = {name: torch.empty(sum(lengths), *shape, dtype=dtype) for name, (dtype, shape) in codec.fields.items()}
    views = [tensor.split(lengths) for tensor in (ids, mask, *encoded.values())]
    samples = []
    for (entry, row_id), *buffers in zip(entries, *views, strict=True):
        shard.read_into(entry, buffers)
        input_ids, loss_mask = (buffer.numpy() for buffer in buffers[:2])
        samples.append(tokens.StoredSample(int(entry["row"]), row_id, float(entry["split"]), input_ids, loss_mask))
    return samples, encoded
