from collections import Counter
from typing import Any

from hs_assets.conversations.catalog import Chunk, last_snapshot
from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.source import Source
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names
from hs_assets.target.pin import pinned_target

REPEAT = "repeats an evaluation prompt"


SKIPPED = "in a skipped chunk"


def drop_stats_of(pipeline: Pipeline, source: Source, with_tokens: bool = True) -> tuple[DropStats, Counter[str]]:
    """The fate of each row so far; and of those kept, how many were truncated and how many answers were cut off."""
    counts: Counter[str] = Counter()
    if not (snapshot := last_snapshot(source, pipeline.store)):
        return DropStats(), counts
    stages = [stage for stage in data_stage_names(pipeline.recipe) if with_tokens and stage != "conversations"]

    read_rows = not pipeline.store.read_only

    def facts_of(chunk: Chunk) -> tuple[list[dict[str, Any]], dict[int, str]]:
        done = (pipeline.artifact(stage, chunk.digest).committed() for stage in stages)
        return [manifest.facts for manifest in done if manifest], pipeline.repeats(chunk, read_rows)

    for chunk, (facts, repeats) in zip(snapshot.chunks, pipeline.store.each(facts_of, snapshot.chunks), strict=True):
        if int(chunk.key) in source.settings.skip_chunks:
            for _ in range(chunk.rows - len(chunk.absent)):
                snapshot.account.drop(SKIPPED, f"{source.label}, chunk {chunk.key}")
            continue
        drops: list[Any] = [{"row": n, "reason": REPEAT, "example": f"id {i}"} for n, i in repeats.items()]
        gone = set(chunk.absent)
        for drop in drops + [drop for own in facts for drop in own.get("drops", ())]:
            if drop["row"] not in gone:
                gone.add(drop["row"])
                snapshot.account.drop(drop["reason"], f"{source.label}, {drop['example']}")
        counts["truncated"] += len({row for own in facts for row in own.get("truncated", ())} - gone)
        counts["answers_cut"] += sum(row not in gone for own in facts for row in own.get("cut", ()))
    return snapshot.account, counts


def row_summary(pipeline: Pipeline) -> dict[str, Any]:
    account, counts, pinned = DropStats(), Counter[str](), pinned_target(pipeline.recipe, pipeline.store) is not None
    for source in pipeline.sources:
        own, own_counts = drop_stats_of(pipeline, source, with_tokens=pinned)
        account.add(own)
        counts += own_counts
    rows = {"read": account.read, "kept": account.kept, "dropped": account.dropped}
    rows |= {"unread_files": account.unread_files, "unread_examples": account.unread_examples}
    return rows | {name: counts[name] for name in ("truncated", "answers_cut")} | {"examples": account.examples}
