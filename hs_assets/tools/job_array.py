"""One task of a job array. It fills the store without Dagster, whose SQLite files machines cannot share."""

import re
from contextlib import closing

from hs_assets.conversations.ingest import ingest
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.stages.local_parallel import begin_stage
from hs_assets.stages.table import CHUNKED_NAMES, chunked_stages, stages_until
from hs_assets.stages.worker import Worker
from hs_assets.store.leases import lease
from hs_assets.store.locks import ingest_lock
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.tools.preflight import check_recipe
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def parse_shard(text: str) -> tuple[int, int]:
    """Return the index and the count in "I/N". N/N means 0/N, so an array may count from 0 or from 1."""
    numbers = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not numbers or not int(numbers[2]) or int(numbers[1]) > int(numbers[2]):
        raise UserError(f"--shard cannot be '{text}'. Write I/N for task I of N, such as 0/8 to 7/8.")
    count = int(numbers[2])
    return int(numbers[1]) % count, count


def run_shard(pipeline: Pipeline, until: str, index: int, count: int, progress: Progress) -> int:
    """Compute one shard's chunks, and return their number. A chunk's shard never changes, however the dataset grows."""
    if until not in CHUNKED_NAMES:
        raise UserError("--shard needs --until states: one draft is trained on all shards, by a later run.")
    names = stages_until(until)
    with ingest_lock():  # the first task reads for all
        check_recipe(pipeline, names)
        for source in pipeline.sources:
            ingest(source, pipeline.store, progress)
        record_gc_root(pipeline)
    chunks = [
        chunk
        for offset, source in enumerate(pipeline.sources)
        for chunk in pipeline.chunks(source)
        if (int(chunk.key) + offset) % count == index
    ]
    with lease(pipeline.store), closing(Worker(progress)) as worker:
        for stage in chunked_stages(pipeline.recipe, names):
            digests = begin_stage(stage, worker, pipeline, chunks)
            if digests:
                list(stage.run(worker, pipeline, digests))
    return len(chunks)
