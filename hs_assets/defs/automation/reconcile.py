"""The runs that bring one recipe up to date, as far as listings and records can tell. It reads no data and no model."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import dagster as dg

from hs_assets.conversations.readers import hub
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, queries
from hs_assets.defs.automation.retries import Attempts
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.planner import MAX_RUNS, ChunkCache, Planner, Work
from hs_assets.defs.queries import REQUESTED_FOR
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.retry_state import FailureRecord, explain_failure, given_up
from hs_assets.registry.production import refresh_request
from hs_assets.stages.base import ChunkedStage
from hs_assets.stages.table import chunked_stages, versioned_stages
from hs_assets.target.pin import pinned_target
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.utils.errors import UserError

MAX_GIVEN_UP = 5  # chunks of one asset. More suggest that the fault is not in the chunks.

Requests = Iterator[dg.RunRequest]


class Reconciler:
    """One tick for one recipe. What it requests is added to `in_flight`, for the recipes that share its assets."""

    def __init__(
        self, pipeline: Pipeline, instance: dg.DagsterInstance, in_flight: queries.InFlight, chunk_cache: ChunkCache
    ) -> None:
        self._pipeline = pipeline
        self._recipe = pipeline.recipe
        self._instance = instance
        self._in_flight = in_flight
        # In this order, a run that ends meanwhile is either still in flight or has its results seen.
        self._attempts = Attempts(pipeline, instance)
        if not all(run.is_success for run in self._attempts.ended):  # it may have discarded a damaged chunk
            chunk_cache.clear()
        self._planner = Planner(pipeline, instance, chunk_cache)
        self.notes: list[str] = []

    def requests(self) -> list[dg.RunRequest]:
        """Return the runs to launch now, and save the retry state. `notes` then says what is held up, and why."""
        requests = list(self._requests())
        self._attempts.save()
        self.notes += map(explain_failure, given_up(self._attempts.state, self._recipe))
        for request in requests:
            self._in_flight.add(request)
        return requests

    def _requests(self) -> Requests:
        record_gc_root(self._pipeline)
        sources = self._pipeline.sources
        if self._is_store_lost():
            invalidate_lost(self._pipeline, self._instance, ChunkCache())
        for source in sources:
            yield from self._ingest(source)
        if not any(self._planner.chunks(source) for source in sources):
            return
        is_pinned = pinned_target(self._recipe, self._pipeline.store) is not None
        for stage in chunked_stages(self._recipe):
            for source in sources:
                # The stage without a target only reports what ingest wrote, and cannot bring a lost chunk back.
                if is_pinned if stage.needs_target else self._planner.is_ingested(source):
                    yield from self._chunks(stage, source)
        yield from self._version() if is_pinned else self._pin_target()

    def _is_store_lost(self) -> bool:
        """Return whether Dagster knows of a reading of a source of which the store has no record."""
        unread = [source for source in self._pipeline.sources if not self._planner.snapshot(source)]
        return any(queries.latest(self._instance, self._source_asset(source))[0] for source in unread)

    # Sources

    def _ingest(self, source: Source) -> Requests:
        """Request a source's ingest if it is due, its files have settled, and it is not in back-off."""
        asset = self._source_asset(source)
        is_due = not self._planner.is_ingested(source)
        # The hub is asked once a night, not at every tick.
        is_watched = not source.location.startswith(hub.PREFIX) and (
            is_due or self._recipe.automation.new_files == "now"
        )
        if is_watched:
            try:
                mark = source.signature()
            except UserError as error:  # such as a drop folder that is still empty
                self.notes.append(str(error))
                return
            snapshot = self._planner.snapshot(source)
            is_due = is_due or not snapshot or snapshot.signature != mark
            has_settled = self._attempts.has_settled(source.id, mark)
        else:
            mark = str(queries.latest(self._instance, asset)[0])
            has_settled = True
        key = f"{source.id} {mark}"
        failed = [run for run in self._ended(asset) if _was_attempt(run, mark)]
        if not is_watched:  # a night's ingest that failed is owed until there is a newer materialization
            is_due = is_due or bool(failed) or self._attempts.failed_before(key)
        if is_due or self._is_refresh_requested(asset):
            self._attempts.count(key, FailureRecord(stage=keys.SOURCE, dataset=source.label), failed)
            if has_settled and self._attempts.allows(key) and not self._in_flight.has(asset):
                yield self._request(Work(asset), mark)

    def _is_refresh_requested(self, source_asset: dg.AssetKey) -> bool:
        """Return whether the monitor has found a drop since the source was last read. A version follows any ingest."""
        drop = refresh_request(self._pipeline.releases()) if self._recipe.monitor.metrics_url else None
        return drop is not None and drop.time.timestamp() > queries.latest_time(self._instance, source_asset)

    # Chunks

    def _chunks(self, stage: ChunkedStage, source: Source) -> Requests:
        """Request the chunks that are ready for a stage, and are neither in flight nor in back-off."""
        asset = keys.asset_key(stage.name, self._recipe, source)
        attempts = self._count_chunk_attempts(stage, source, asset)
        max_attempts = self._recipe.automation.max_attempts
        if sum(count >= max_attempts for count in attempts.values()) >= MAX_GIVEN_UP:
            self.notes.append(f"The {stage.name} of dataset '{source.label}' are on hold: too many chunks have failed.")
            return
        if asset in self._in_flight.backfilled:
            return
        spans = self._in_flight.spans(asset)
        in_flight = {chunk for span in spans for chunk in self._planner.between(source, *span)}
        in_back_off = {chunk for chunk in attempts if not self._attempts.allows(f"{asset} {chunk}")}
        ready = self._planner.chunk_work(stage, source, without=in_flight | in_back_off)

        # A chunk's last attempt is a run to itself, so that it is not given up on for a neighbour's fault.
        alone = {chunk for chunk, count in attempts.items() if count + 1 >= max_attempts}
        size = stage.chunks_per_run(self._recipe)
        works = (part for work in ready for part in work.split(size, alone))
        worth_it = (work for work in works if len(work.partitions) == size or not self._will_grow(work, stage, source))
        yield from map(self._request, islice(worth_it, max(0, MAX_RUNS - len(spans))))

    def _count_chunk_attempts(self, stage: ChunkedStage, source: Source, asset: dg.AssetKey) -> dict[str, int]:
        """Count newly ended runs against the chunks that stopped them, and return each failed chunk's attempts."""
        failed = defaultdict(list)
        for run in self._ended(asset):
            failed[self._failed_chunk(stage, source, run)].append(run)
        attempts = {}
        for chunk in self._planner.missing(stage, source):
            key = f"{asset} {chunk}"
            if chunk in failed or self._attempts.failed_before(key):
                work = FailureRecord(stage=stage.name, dataset=source.label, partition=chunk)
                attempts[chunk] = self._attempts.count(key, work, failed[chunk])
        return attempts

    def _failed_chunk(self, stage: ChunkedStage, source: Source, run: dg.DagsterRun) -> str | None:
        """Return the chunk at which a run stopped. It takes them in order, so that is the first it did not commit."""
        missing = self._planner.missing(stage, source)
        left = [missing[key] for key in self._planner.between(source, *queries.span(run)) if key in missing]
        if not left:
            return None
        uncommitted = (chunk for chunk in left if not stage.output(self._pipeline, chunk.digest).committed())
        return next(uncommitted, left[0]).key

    def _will_grow(self, work: Work, stage: ChunkedStage, source: Source) -> bool:
        """Return whether a chunk beside a partial batch is on its way, so that loading the model should wait for it."""
        failures = self._attempts.state.troubles.values()
        has_failed_chunks = any(failure.dataset == source.label and failure.partition for failure in failures)
        if has_failed_chunks or not self._recipe.gpus(stage.name):
            return False
        neighbours = [int(work.partitions[0]) - 1, int(work.partitions[-1]) + 1]
        return any(f"{number:06d}" in self._planner.blocked(stage, source) for number in neighbours)

    # Versions

    def _version(self) -> Requests:
        """Request the next stage of the reported version or, once it has none, a look at whether a new one is due.

        A version is finished before the next is made, or a steady flow of files would never give a draft.
        """
        steps = [keys.VERSION, *(stage.name for stage in versioned_stages(self._recipe))]
        is_busy = any(self._in_flight.has(keys.asset_key(step, self._recipe)) for step in steps)
        changes = self._planner.changes_since_version()
        version = None if "settings_id" in changes else self._planner.reported_version
        if version and (planned := self._planner.version_work(version)):
            stage, work = planned
            key = f"{stage.name} {version.name}"
            reached = stage.checkpoint_step(self._pipeline, version)
            failed = [run for run in self._ended(work.asset) if queries.span(run)[0] == version.name]
            attempts = self._attempts.count(
                key, FailureRecord(stage=stage.name, partition=version.name, reached=reached), failed
            )
            if attempts < self._recipe.automation.max_attempts:
                waits_for_repair = attempts > 0 and not self._planner.has_all_chunks()
                if not is_busy and not waits_for_repair and self._attempts.allows(key):
                    yield self._request(work)
                return
        is_ingesting = any(self._in_flight.has(self._source_asset(source)) for source in self._pipeline.sources)
        if (changes or not version) and not is_busy and not is_ingesting and self._planner.has_all_chunks():
            asset = keys.asset_key(keys.VERSION, self._recipe)
            mark = "-".join(self._planner.version_marks().values())
            if self._may_launch(keys.job_name(asset), mark):
                yield self._request(Work(asset), mark)

    def _pin_target(self) -> Requests:
        job = keys.pin_job_name(self._recipe)
        if self._may_launch(job, "target"):
            yield dg.RunRequest(job_name=job, tags={queries.RECIPE: self._recipe.name, REQUESTED_FOR: "target"})

    def _may_launch(self, job: str, mark: str) -> bool:
        """Count the attempts of a job that is still needed for these inputs, and return whether it may run now."""
        key = f"prepare {mark}"
        failed = [run for run in self._attempts.ended if run.job_name == job and run.tags.get(REQUESTED_FOR) == mark]
        self._attempts.count(key, FailureRecord(stage=f"the job {job}"), failed)
        return self._attempts.allows(key) and job not in self._in_flight.jobs

    def _source_asset(self, source: Source) -> dg.AssetKey:
        return keys.asset_key(keys.SOURCE, self._recipe, source)

    def _ended(self, asset: dg.AssetKey) -> list[dg.DagsterRun]:
        return [run for run in self._attempts.ended if asset in (run.asset_selection or ())]

    def _request(self, work: Work, mark: str | None = None) -> dg.RunRequest:
        tags = {queries.RECIPE: self._recipe.name, **work.tags}
        if mark:
            tags[REQUESTED_FOR] = mark
        return dg.RunRequest(job_name=keys.job_name(work.asset), asset_selection=[work.asset], tags=tags)


def _was_attempt(run: dg.DagsterRun, mark: str) -> bool:
    """Return whether an ended ingest should have read these files. The schedule's runs count only if they failed."""
    return run.tags[REQUESTED_FOR] == mark if REQUESTED_FOR in run.tags else not run.is_success
