"""A stored chunk of conversations."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from hs_assets.conversations.conversation import Conversation
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
from hs_assets.store.tables import read_table, write_table

FOLDER = "conversations"
FILE = "conversations.parquet"
SCHEMA = pa.schema({"key": pa.string(), "id": pa.string(), "messages": pa.string(), "tools": pa.string()})


def conversations_artifact(store: Store, digest: str) -> Artifact:
    return Artifact(store, f"{FOLDER}/{digest}")


def to_row(conversation: Conversation) -> dict[str, Any]:
    messages, tools = (json.dumps(part, ensure_ascii=False) for part in (conversation.messages, conversation.tools))
    return {"key": conversation.key, "id": conversation.id, "messages": messages, "tools": tools}


def write_conversations(artifact: Artifact, rows: list[dict[str, Any]]) -> None:
    with Writer(artifact) as writer:
        write_table(writer, FILE, SCHEMA, rows)
        writer.commit(rows=len(rows))


def read_conversations(artifact: Artifact) -> Iterator[Conversation]:
    for batch in read_table(artifact, FILE):
        for row in batch.to_pylist():
            yield Conversation(row["id"], json.loads(row["messages"]), json.loads(row["tools"]))


def read_keys(artifact: Artifact) -> Iterable[str]:
    return (key for batch in read_table(artifact, FILE, ["key"]) for key in batch["key"].to_pylist())
