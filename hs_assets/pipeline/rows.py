"""Accounts for every row of a recipe's datasets: read = kept + dropped, by reason."""

from collections import Counter
from typing import Any

from hs_assets.conversations.catalog import Chunk, last_snapshot
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names
from hs_assets.target.pin import pinned_target

# Reasons for which a row is dropped.
REPEAT = "repeats an evaluation prompt"
SKIPPED = "in a skipped chunk"
LEFT_OUT = "not needed to adapt the draft to the target's new weights"


def row_summary(pipeline: Pipeline) -> dict[str, Any]:
    """Return the `rows` object of `status --json`: the drop statistics of all the datasets together."""
    total = DropStats()
    shortened: Counter[str] = Counter()
    is_pinned = pinned_target(pipeline.recipe, pipeline.store) is not None
    for source in pipeline.sources:
        stats, counts = drop_stats_of(pipeline, source, with_tokens=is_pinned)
        total.add(stats)
        shortened += counts
    return {
        "read": total.read,
        "kept": total.kept,
        "dropped": total.dropped,
        "unread_files": total.unread_files,
        "unread_examples": total.unread_examples,
        "truncated": shortened["truncated"],
        "answers_cut": shortened["answers_cut"],
        "examples": total.examples,
    }


def drop_stats_of(pipeline: Pipeline, source: Source, with_tokens: bool = True) -> tuple[DropStats, Counter[str]]:
    """Return a dataset's drop statistics so far, and how many of its kept rows are `truncated` or have `answers_cut`.

    Without `with_tokens`, it leaves out the stages that need the target.
    """
    shortened: Counter[str] = Counter()
    snapshot = last_snapshot(source, pipeline.store)
    if not snapshot:
        return DropStats(), shortened
    stats = snapshot.account  # this holds what was dropped while the dataset was read
    stages = data_stage_names(pipeline.recipe)[1:] if with_tokens else []
    answers = pipeline.tokens.answers if with_tokens else None

    def look_up(chunk: Chunk) -> tuple[list[dict[str, Any]], dict[int, str]]:
        manifests = (pipeline.artifact(stage, chunk.digest).committed() for stage in stages)
        metadata = [manifest.facts for manifest in manifests if manifest]
        return metadata, pipeline.repeats(chunk.digest, answers, not pipeline.store.read_only)

    found = pipeline.store.each(look_up, snapshot.chunks)
    left_out = pipeline.left_out()
    for chunk, (metadata, contaminated) in zip(snapshot.chunks, found, strict=True):
        is_skipped = int(chunk.key) in source.settings.skip_chunks
        if is_skipped or chunk.digest in left_out:
            for _ in range(chunk.rows - len(chunk.absent)):
                stats.drop(SKIPPED if is_skipped else LEFT_OUT, f"{source.label}, chunk {chunk.key}")
            continue
        gone = set(chunk.absent)
        for drop in _drops(metadata, contaminated):
            if drop["row"] not in gone:
                gone.add(drop["row"])
                stats.drop(drop["reason"], f"{source.label}, {drop['example']}")
        shortened["truncated"] += len({row for facts in metadata for row in facts.get("truncated", ())} - gone)
        shortened["answers_cut"] += sum(row not in gone for facts in metadata for row in facts.get("cut", ()))
    return stats, shortened


def _drops(metadata: list[dict[str, Any]], contaminated: dict[int, str]) -> list[dict[str, Any]]:
    """Return a chunk's dropped rows: those that repeat an evaluation prompt, and then those of each stage."""
    repeats = [{"row": row, "reason": REPEAT, "example": f"id {row_id}"} for row, row_id in contaminated.items()]
    return repeats + [drop for facts in metadata for drop in facts.get("drops", ())]
