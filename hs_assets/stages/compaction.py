"""Take rows out of a committed chunk, with no model. The others keep their numbers and their bytes."""

from itertools import groupby
from typing import Any

from hs_assets.conversations import chunks as conversations
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.tables import read_table, write_table
from hs_assets.tokens import chunks as tokens

INDEX = "index.parquet"


def rows_held(artifact: Artifact, rows: set[int]) -> set[int]:
    """Those of the rows of which the chunk has anything, if only an id."""
    if not (manifest := artifact.committed()) or rows <= set(manifest.facts.get("removed", ())):
        return set()
    if conversations.FILE in manifest.files:
        held = {row for row, (key, _) in enumerate(conversations.read_identities(artifact)) if key}
    else:
        table = read_table(artifact, INDEX if INDEX in manifest.files else tokens.FILE, ["row"])
        held = {row for batch in table for row in batch["row"].to_pylist()}
    return rows & (held | {drop["row"] for drop in manifest.facts.get("drops", ())})


def compact(artifact: Artifact, rows: set[int]) -> None:
    old = artifact.manifest()
    rewrite = _states if INDEX in old.files else _tokens if tokens.FILE in old.files else _conversations
    with Writer(artifact) as writer:
        facts = rewrite(writer, old, rows) | {"removed": sorted(rows.union(old.facts.get("removed", ())))}
        for name in {"truncated", "cut"} & old.facts.keys():
            facts[name] = [row for row in old.facts[name] if row not in rows]
        if "drops" in old.facts:
            facts["drops"] = [drop for drop in old.facts["drops"] if drop["row"] not in rows]
        writer.supersede(old, **facts)


def _conversations(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    """Or answers, which have their form."""
    gone = rows & {number for number, (key, _) in enumerate(conversations.read_identities(writer.artifact)) if key}
    gone -= {drop["row"] for drop in old.facts.get("drops", ())}
    stored = (row for batch in read_table(writer.artifact, conversations.FILE) for row in batch.to_pylist())
    kept = (conversations.TOMBSTONE if number in rows else row for number, row in enumerate(stored))
    write_table(writer, conversations.FILE, conversations.SCHEMA, kept)
    return {"rows": old.facts["rows"] - len(gone)}


def _tokens(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    return tokens.write_samples(writer, (one for one in tokens.read_samples(writer.artifact) if one.row not in rows))


def _states(writer: Writer, old: Manifest, rows: set[int]) -> dict[str, Any]:
    """Only the parts that hold such a row are written again."""
    import torch

    from hs_assets.states import shards
    from hs_assets.store.specs import StateSpec

    shard, codec = shards.Shard(writer.artifact), shards.codec_of(StateSpec(**old.facts["spec"]))
    # A row that ran out of memory may have left its earlier samples in any part, outside the index.
    everywhere, entries = any(drop["row"] in rows for drop in old.facts.get("drops", ())), []
    for part, group in groupby(zip(shard.index(), shard.ids(), strict=True), lambda pair: int(pair[0]["part"])):
        held = list(group)
        if not (kept := [(entry, name) for entry, name in held if entry["row"] not in rows]):
            continue
        if len(kept) == len(held) and not everywhere:
            writer.keep(old, shards.part_name(part))
            entries += [{"id": name, **dict(zip(shards.COLUMNS, entry.item(), strict=True))} for entry, name in kept]
            continue
        lengths, samples = [int(entry["tokens"]) for entry, _ in kept], []
        ids, mask = torch.empty(2, sum(lengths), dtype=torch.int32)
        encoded = {name: torch.empty(sum(lengths), *shape, dtype=kind) for name, (kind, shape) in codec.fields.items()}
        pieces = (tensor.split(lengths) for tensor in (ids, mask, *encoded.values()))
        for (entry, name), *buffers in zip(kept, *pieces, strict=True):
            shard.read_into(entry, buffers)
            arrays = buffers[0].numpy(), buffers[1].numpy()
            samples.append(tokens.StoredSample(int(entry["row"]), name, float(entry["split"]), *arrays))
        entries += shards.write_part(writer, part, samples, encoded)
    shards.write_index(writer, entries)
    if shards.CALIBRATION in old.files:
        writer.keep(old, shards.CALIBRATION)
    return shards.counts(entries)
