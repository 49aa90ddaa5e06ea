"""Takes rows out of a committed chunk, with no model. The other rows keep their numbers and their bytes."""

from collections.abc import Callable
from typing import Any

from hs_assets.conversations import chunks as conversations
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.tables import read_table, write_table
from hs_assets.tokens import chunks as tokens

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
