"""Takes rows out of a committed chunk, with no model. The other rows keep their numbers and their bytes."""

from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING, Any

from hs_assets.conversations import chunks as conversations
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.specs import StateSpec
from hs_assets.store.tables import read_table, write_table
from hs_assets.tokens import chunks as tokens

if TYPE_CHECKING:
    from hs_assets.states.codec import Codec
    from hs_assets.states.shards import Shard

STATES_INDEX = "index.parquet"

# Writes a chunk's files without the rows, and returns the facts that change.
Rewrite = Callable[[Writer, Manifest, set[int]], dict[str, Any]]


def replace_without(artifact: Artifact, rows: set[int], rewrite: Rewrite) -> None:
    """Replace a committed chunk with one that holds nothing of these rows, in its files or in its manifest."""
    old = artifact.manifest()
    with Writer(artifact) as writer:
        facts = rewrite(writer, old, rows)
        facts["removed"] = sorted(rows.union(old.facts.get("removed", ())))
        for name in {"truncated", "cut"} & old.facts.keys():
            facts[name] = [row for row in old.facts[name] if row not in rows]
        if "drops" in old.facts:
            facts["drops"] = [drop for drop in old.facts["drops"] if drop["row"] not in rows]
        writer.supersede(old, **facts)


def rewrite_conversations(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    """Write conversations, or answers, with a tombstone in place of each of the rows."""
    present = {number for number, (key, _) in enumerate(conversations.read_identities(writer.artifact)) if key}
    counted = present - {drop["row"] for drop in old.facts.get("drops", ())}
    stored = (row for batch in read_table(writer.artifact, conversations.FILE) for row in batch.to_pylist())
    kept = (conversations.TOMBSTONE if number in rows else row for number, row in enumerate(stored))
    write_table(writer, conversations.FILE, conversations.SCHEMA, kept)
    return {"rows": old.facts["rows"] - len(rows & counted)}


def rewrite_tokens(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    """Write the samples of all other rows."""
    samples = tokens.read_samples(writer.artifact)
    return tokens.write_samples(writer, (sample for sample in samples if sample.row not in rows))


def rewrite_states(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    """Write the states of all other rows. A part that holds none of the rows is kept as it is."""
    from hs_assets.states import shards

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
    shard: "Shard", codec: "Codec", entries: list[tuple[Any, Any]]
) -> tuple[list[tokens.StoredSample], dict[str, Any]]:
    """Return the samples for these pairs of an index entry and a row id, and their states, still encoded."""
    import torch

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
