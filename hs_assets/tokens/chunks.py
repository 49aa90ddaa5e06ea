"""Tokenize a chunk of conversations, and write and read the stored samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hs_assets.conversations.chunks import is_tombstone
from hs_assets.conversations.conversation import Conversation, InvalidRow
from hs_assets.store.artifacts import Artifact, Manifest, Writer
from hs_assets.store.tables import read_table, write_table
from hs_assets.tokens.prefix_tree import PrefixTree
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.progress import Progress

FILE = "samples.parquet"
SCHEMA = pa.schema(
    {
        "row": pa.int32(),
        "id": pa.string(),
        "split": pa.float64(),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
    }
)


@dataclass(frozen=True)
class StoredSample:
    row: int  # the number of its conversation in the chunk
    id: str
    split: float  # see `Conversation.split`
    input_ids: np.ndarray
    loss_mask: np.ndarray


def tokenize(
    conversations: Iterable[Conversation | None], tokenizer: ChatTokenizer, out: Artifact, progress: Progress
) -> Manifest:
    """Commit the samples of a chunk's conversations to `out`, and return the manifest, which lists the dropped rows.

    None stands for a row that an earlier stage dropped and counted, so that the others keep their numbers.
    """
    drops: list[dict[str, Any]] = []
    truncated: list[int] = []

    def samples() -> Iterator[StoredSample]:
        for row, conversation in enumerate(conversations):
            progress.advance(1)
            if conversation is None or is_tombstone(conversation):
                continue
            try:
                tokenized = tokenizer.samples(conversation)
            except InvalidRow as problem:
                example = problem.at(f"id {conversation.id:.80}")
                drops.append({"row": row, "reason": problem.reason, "example": example})
                continue
            if any(sample.truncated for sample in tokenized):
                truncated.append(row)
            for sample in tokenized:
                ids = np.array(sample.input_ids, np.int32)
                mask = np.array(sample.loss_mask, np.int8)
                yield StoredSample(row, conversation.id, conversation.split, ids, mask)

    with Writer(out) as writer:
        counts = write_samples(writer, samples())
        return writer.commit(**counts, drops=drops, truncated=truncated)


def write_samples(writer: Writer, samples: Iterable[StoredSample]) -> dict[str, int]:
    """Write the samples, and return the counts that belong in the manifest."""
    counts = {"rows": 0, "samples": 0, "tokens": 0, "answer_tokens": 0}
    tree = PrefixTree()

    def rows() -> Iterator[dict[str, Any]]:
        last_row = None
        for sample in samples:
            if sample.row != last_row:
                counts["rows"] += 1
            counts["samples"] += 1
            counts["tokens"] += len(sample.input_ids)
            counts["answer_tokens"] += int(np.count_nonzero(sample.loss_mask))
            last_row = sample.row
            tree.add(sample.input_ids)
            yield vars(sample)

    write_table(writer, FILE, SCHEMA, rows())
    return counts | {"distinct_tokens": sum(len(segment.input_ids) for segment in tree.segments())}


def distinct_tokens(manifest: Manifest) -> int:
    """Return a chunk's tokens with each shared prefix counted once, or all of them if the manifest does not say."""
    return manifest.facts.get("distinct_tokens", manifest.facts["tokens"])


def read_samples(artifact: Artifact) -> Iterator[StoredSample]:
    for batch in read_table(artifact, FILE):
        for row, row_id, split, ids, mask in zip(*batch.columns, strict=True):
            yield StoredSample(
                row.as_py(), row_id.as_py(), split.as_py(), ids.values.to_numpy(), mask.values.to_numpy()
            )
