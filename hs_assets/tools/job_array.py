"""One task of a job array. It fills the store without Dagster, whose SQLite files machines cannot share."""

import re
from contextlib import closing

from filelock import FileLock

from hs_assets.conversations.ingest import ingest
from hs_assets.defs.local.instance import dagster_home
from hs_assets.defs.local.run import announce
from hs_assets.pipeline.pipeline import CHUNKED_NAMES, Pipeline, data_stage_names
from hs_assets.stages.local_parallel import spread
from hs_assets.stages.worker import Worker
from hs_assets.store.leases import lease
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.tools.preflight import check_recipe
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress


def parse_shard(text: str) -> tuple[int, int]:
    """N/N is 0/N, so an array may count from 0 or from 1."""
    numbers = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not numbers or not int(numbers[2]) or int(numbers[1]) > int(numbers[2]):
        raise UserError(f"--shard cannot be '{text}'. Write I/N for task I of N, such as 0/8 to 7/8.")
    return int(numbers[1]) % int(numbers[2]), int(numbers[2])


def run_shard(pipeline: Pipeline, until: str, index: int, count: int, progress: Progress) -> int:
    """Returns the number of chunks in the shard. A chunk's shard never changes, however the dataset grows."""
    if until not in CHUNKED_NAMES:
        raise UserError("--shard needs --until states: one draft is trained on all shards, by a later run.")
    stages = CHUNKED_NAMES[: CHUNKED_NAMES.index(until) + 1]
    with FileLock(dagster_home() / "shards.lock"):  # the first task reads for all
        check_recipe(pipeline, stages)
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
        for stage in data_stage_names(pipeline.recipe):
            if stage in stages and (digests := announce(pipeline, stage, chunks, progress)):
                spread(pipeline, stage, digests, progress, worker.close)
                for _ in getattr(worker, stage)(pipeline, digests):
                    pass
    return len(chunks)
