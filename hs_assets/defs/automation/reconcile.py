"""The runs that bring one recipe up to date, as far as can be told by listing. Nothing here reads data or a model."""

from collections import defaultdict
from collections.abc import Iterator
from posixpath import basename

import dagster as dg

from hs_assets.conversations.readers import hub
from hs_assets.conversations.source import Source
from hs_assets.defs import keys, queries
from hs_assets.defs.automation.prepare import data_mark, prepared, settings_mark
from hs_assets.defs.automation.retries import MARK, Attempts
from hs_assets.defs.invalidate import invalidate_lost
from hs_assets.defs.planner import ChunkCache, Planner, Work, chunks_per_run
from hs_assets.pipeline.pipeline import VERSIONED_NAMES, Pipeline, data_stage_names
from hs_assets.pipeline.retry_state import FailureRecord, explain_failure, given_up
from hs_assets.registry.versions import checkpoint_steps
from hs_assets.target.pin import pinned_target
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.utils.errors import UserError

MAX_RUNS = 64  # of one asset, queued or running
MAX_GIVEN_UP = 5  # chunks of one asset. More say that the fault is not in the chunks.


class Reconciler:
    """One tick for one recipe. What it requests is entered in `in_hand`, for the recipes that share its assets."""

    def __init__(
        self, pipeline: Pipeline, instance: dg.DagsterInstance, in_hand: queries.InHand, holdings: ChunkCache
    ) -> None:
        self._pipeline, self._recipe, self._instance, self._in_hand = pipeline, pipeline.recipe, instance, in_hand
        # In this order, a run that ends meanwhile is either in hand or has its results seen.
        self._attempts = Attempts(pipeline, instance)
        if not all(run.is_success for run in self._attempts.ended):  # it may have met damage
            holdings.forget()
        self._planner = Planner(pipeline, instance, holdings)
        self.notes: list[str] = []

    def requests(self) -> list[dg.RunRequest]:
        requests = list(self._requests())
        self._attempts.save()
        self.notes += map(explain_failure, given_up(self._attempts.ledger, self._recipe))
        for request in requests:
            for asset in request.asset_selection or ():
                self._in_hand.spans[asset].append(queries.span(request))
        return requests

    def _requests(self) -> Iterator[dg.RunRequest]:
        record_gc_root(self._pipeline)
        sources = self._pipeline.sources
        unread = (keys.asset_key("source", self._recipe, s) for s in sources if not self._planner.snapshot(s))
        if any(queries.latest(self._instance, asset)[0] for asset in unread):  # the store is lost
            invalidate_lost(self._pipeline, self._instance, ChunkCache())
        for source in sources:
            yield from self._ingest(source)
        if not any(self._planner.chunks(source) for source in sources):
            return
        pinned = pinned_target(self._recipe, self._pipeline.store) is not None
        for stage in data_stage_names(self._recipe) if pinned else ["conversations"]:
            for source in sources:
                if stage != "conversations" or self._planner.ingested(source):  # only ingest brings one back
                    yield from self._chunks(stage, source)
        yield from self._version() if pinned else self._prepare("target")

    def _ingest(self, source: Source) -> Iterator[dg.RunRequest]:
        asset, snapshot = keys.asset_key("source", self._recipe, source), self._planner.snapshot(source)
        due, settled, mark = not self._planner.ingested(source), True, str(queries.latest(self._instance, asset)[0])
        # The hub is asked once a night, not at every tick.
        watched = not source.location.startswith(hub.PREFIX) and (due or self._recipe.automation.new_files == "now")
        if watched:
            try:
                mark = source.signature()
            except UserError as error:  # such as a drop folder that is still empty
                self.notes.append(str(error))
                return
            due = due or not snapshot or snapshot.signature != mark
            settled = self._attempts.has_settled(source.id, mark)
        key, ended = f"{source.id} {mark}", self._ended(asset)
        blamed = [run for run in ended if (run.tags[MARK] == mark if MARK in run.tags else not run.is_success)]
        if not watched:  # a night's ingest that failed is owed until there is a newer materialization
            due = due or bool(blamed) or self._attempts.failed_before(key)
        if due:
            self._attempts.count(key, FailureRecord(stage="source", dataset=source.label), blamed)
            if settled and self._attempts.allows(key) and not self._in_hand.has(asset):
                yield self._request(Work(asset), mark)

    def _chunks(self, stage: str, source: Source) -> Iterator[dg.RunRequest]:
        asset, missing = keys.asset_key(stage, self._recipe, source), self._planner.missing(stage, source)
        blamed = defaultdict(list)
        for run in self._ended(asset):
            blamed[self._culprit(stage, source, run)].append(run)
        attempts, resting = {}, set()
        for chunk in missing:
            if chunk in blamed or self._attempts.failed_before(f"{asset} {chunk}"):
                trouble = FailureRecord(stage=stage, dataset=source.label, partition=chunk)
                attempts[chunk] = self._attempts.count(f"{asset} {chunk}", trouble, blamed[chunk])
                resting |= set() if self._attempts.allows(f"{asset} {chunk}") else {chunk}
        most = self._recipe.automation.max_attempts
        if sum(count >= most for count in attempts.values()) >= MAX_GIVEN_UP:
            self.notes.append(f"The {stage} of dataset '{source.label}' are on hold: too many chunks have failed.")
            return
        if asset in self._in_hand.backfilled:
            return
        spans, size = self._in_hand.of(asset), chunks_per_run(self._recipe, stage)
        taken = {chunk for span in spans for chunk in self._planner.between(source, *span)}
        # A chunk's last attempt is its own, so that it is not given up on for a neighbour's fault.
        alone = {chunk for chunk, count in attempts.items() if count + 1 >= most}
        ready = self._planner.chunk_work(stage, source, without=taken | resting)
        works = (part for work in ready for part in work.split(size, alone))
        # A model is not loaded for a part of a batch while the rest is on its way.
        troubled = {t.partition for t in self._attempts.ledger.troubles.values() if t.dataset == source.label}
        coming = set() if troubled - {None} or not self._recipe.gpus(stage) else self._planner.blocked(stage, source)
        full = (
            work for work in works if len(work.partitions) == size or not any(key in coming for key in _beside(work))
        )
        for _, work in zip(range(MAX_RUNS - len(spans)), full, strict=False):
            yield self._request(work)

    def _culprit(self, stage: str, source: Source, run: dg.DagsterRun) -> str | None:
        """A run takes its chunks in order, so it stopped at the first that it did not commit."""
        missing = self._planner.missing(stage, source)
        left = [missing[key] for key in self._planner.between(source, *queries.span(run)) if key in missing]
        undone = (chunk for chunk in left if not self._pipeline.artifact(stage, chunk.digest).committed())
        return next(undone, left[0]).key if left else None

    def _version(self) -> Iterator[dg.RunRequest]:
        """A version is seen through before the next is made, or a steady flow of files would never give a draft."""
        pipeline, record = self._pipeline, prepared(self._pipeline)
        stages = {stage: keys.asset_key(stage, self._recipe) for stage in VERSIONED_NAMES}
        busy = any(map(self._in_hand.has, stages.values()))
        registered = self._instance.get_dynamic_partitions(keys.version_partitions(self._recipe))
        for stage, asset in stages.items():
            if not record or record.version not in registered:
                record = None
            elif not self._planner.holds(asset, record.version, record.results[stage]):
                key, work = f"{stage} {record.version}", FailureRecord(stage=stage, partition=record.version)
                if stage == "draft":
                    work.reached = max(checkpoint_steps(pipeline.store, basename(record.results[stage][0])), default=0)
                blamed = [run for run in self._ended(asset) if queries.span(run)[0] == record.version]
                if self._attempts.count(key, work, blamed) >= self._recipe.automation.max_attempts:
                    break
                mending = key in self._attempts.ledger.troubles and not self._planner.has_states()
                if not busy and not mending and self._attempts.allows(key):
                    yield self._request(Work(asset, [record.version]))
                return
        ingesting = any(self._in_hand.has(keys.asset_key("source", self._recipe, s)) for s in pipeline.sources)
        data = data_mark(pipeline, self._instance)
        if not busy and not ingesting and (not record or record.data != data) and self._planner.has_states():
            yield from self._prepare(f"{settings_mark(pipeline)}-{data}")

    def _prepare(self, mark: str) -> Iterator[dg.RunRequest]:
        job, key = keys.prepare_job_name(self._recipe), f"prepare {mark}"
        blamed = [run for run in self._attempts.ended if run.job_name == job and run.tags.get(MARK) == mark]
        self._attempts.count(key, FailureRecord(stage=f"the job {job}"), blamed)
        if self._attempts.allows(key) and job not in self._in_hand.jobs:
            yield dg.RunRequest(job_name=job, tags={queries.RECIPE: self._recipe.name, MARK: mark})

    def _ended(self, asset: dg.AssetKey) -> list[dg.DagsterRun]:
        return [run for run in self._attempts.ended if asset in (run.asset_selection or ())]

    def _request(self, work: Work, mark: str | None = None) -> dg.RunRequest:
        tags = {queries.RECIPE: self._recipe.name, **work.tags} | ({MARK: mark} if mark else {})
        return dg.RunRequest(job_name=keys.job_name(work.asset), asset_selection=[work.asset], tags=tags)


def _beside(work: Work) -> list[str]:
    return [f"{int(work.partitions[0]) - 1:06d}", f"{int(work.partitions[-1]) + 1:06d}"]
