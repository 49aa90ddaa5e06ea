"""Write and read a stored chunk of conversations, which is one Parquet file."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from hs_assets.conversations.conversation import Conversation, to_json
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
from hs_assets.store.tables import read_table, write_table

FILE = "conversations.parquet"
SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "id": pa.string(),
        "messages": pa.string(),
        "tools": pa.string(),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
    }
)
COLUMNS = SCHEMA.names


def conversations_artifact(store: Store, digest: str) -> Artifact:
    return Artifact(store, paths.conversations(digest))


def to_row(conversation: Conversation) -> dict[str, Any]:
    """Return the conversation as a row of the Parquet file."""
    return {
        "key": conversation.key,
        "id": conversation.id,
        "messages": to_json(conversation.messages),
        "tools": to_json(conversation.tools),
        "input_ids": conversation.input_ids,
        "loss_mask": conversation.loss_mask,
    }


TOMBSTONE = to_row(Conversation("", [])) | {"key": ""}  # keeps the position of a deleted row


def is_tombstone(row: Conversation) -> bool:
    return not row.messages and row.input_ids is None


def write_conversations(artifact: Artifact, rows: list[dict[str, Any]]) -> None:
    with Writer(artifact) as writer:
        write_table(writer, FILE, SCHEMA, rows)
        writer.commit(rows=len(rows))


def read_conversations(artifact: Artifact) -> Iterator[Conversation]:
    for batch in read_table(artifact, FILE):
        for row in batch.to_pylist():
            messages = json.loads(row["messages"])
            tools = json.loads(row["tools"])
            yield Conversation(row["id"], messages, tools, row["input_ids"], row["loss_mask"])


def read_identities(artifact: Artifact) -> list[tuple[str, str]]:
    """Return the key and the id of each row, without reading its text."""
    return [(row["key"], row["id"]) for batch in read_table(artifact, FILE, ["key", "id"]) for row in batch.to_pylist()]
