"""Counts the attempts at each piece of work, so that none is tried for ever.

Recipes share assets. Each recipe counts every failed run of its assets, whichever recipe it was launched for, so
that they all wait and give up together.
"""

import time

import dagster as dg

from hs_assets.defs import keys, queries
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.retry_state import FailureRecord, read_retry_state, retry_state_path
from hs_assets.stages.table import chunked_stages

WINDOW_SECONDS = 300  # of ended runs that are looked at again, since clocks differ
BACKOFF_FACTOR = 4
MAX_BACKOFF_STEPS = 4


class Attempts:
    """One tick's view of a recipe's retry state. Work that the tick does not ask about is done, and is forgotten."""

    def __init__(self, pipeline: Pipeline, instance: dg.DagsterInstance) -> None:
        self._pipeline = pipeline
        self._instance = instance
        self._settings = pipeline.recipe.automation
        self._before = read_retry_state(pipeline.store, pipeline.recipe)
        self._now = time.time()
        since = (self._now // WINDOW_SECONDS - 1) * WINDOW_SECONDS
        ended = queries.ended_since(instance, pipeline.recipe, _shareable_assets(pipeline), self._before.since or since)
        counted = sorted(run.run_id for run in ended)
        known = set(self._before.counted if self._before.since else counted)
        self.ended = [run for run in reversed(ended) if run.run_id not in known]  # since the last tick, oldest first
        self.state = self._before.model_copy(
            update={"since": since, "counted": counted, "troubles": {}, "listings": {}}
        )

    def failed_before(self, key: str) -> bool:
        """Return whether an earlier tick counted a failure of this work."""
        return key in self._before.troubles

    def count(self, key: str, work: FailureRecord, failed: list[dg.DagsterRun]) -> int:
        """Record that work is missing although the `failed` runs should have done it, and return its attempts."""
        failure = self._before.troubles.get(key, work)
        if work.reached > failure.reached:  # a draft that trains for days may be preempted any number of times
            failure = work
        if failed:
            error = queries.why_it_failed(self._instance, failed[-1])
            attempts = failure.attempts + len(failed)
            failure = failure.model_copy(update={"attempts": attempts, "at": self._now, "error": error})
        if failure.attempts:
            self.state.troubles[key] = failure
        return failure.attempts

    def allows(self, key: str) -> bool:
        """Return whether work that was counted may be tried now: it is neither given up on nor in back-off."""
        failure = self.state.troubles.get(key)
        if not failure:
            return True
        if failure.attempts >= self._settings.max_attempts:
            return False
        wait = self._settings.retry_seconds * BACKOFF_FACTOR ** min(failure.attempts - 1, MAX_BACKOFF_STEPS)
        return self._now - failure.at >= wait

    def has_settled(self, source: str, signature: str) -> bool:
        """Return whether the files have been unchanged for long enough. Their times cannot tell: copies keep them."""
        seen, since = self._before.listings.get(source, ("", 0.0))
        if seen != signature:
            since = self._now
        self.state.listings[source] = (signature, since)
        return self._now - since >= self._settings.settle_seconds

    def save(self) -> None:
        """Write the retry state if it has changed."""
        if self.state != self._before:
            self._pipeline.store.replace(retry_state_path(self._pipeline.recipe), self.state)


def _shareable_assets(pipeline: Pipeline) -> set[dg.AssetKey]:
    steps = [keys.SOURCE, *(stage.name for stage in chunked_stages(pipeline.recipe))]
    return {keys.asset_key(step, pipeline.recipe, source) for step in steps for source in pipeline.sources}
