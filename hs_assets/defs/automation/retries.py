"""Counts the attempts at each piece of work, so that none is tried for ever.

Recipes share assets. Each recipe counts every failed run of its assets, whichever recipe it was launched for, so
that they all wait and give up together.
"""

import time

import dagster as dg

from hs_assets.defs import keys, queries
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names
from hs_assets.pipeline.retry_state import FailureRecord, read_retry_state, retry_state_path

MARK = "hs-assets/for"  # on a run: what its work looked like when it was requested
WINDOW_SECONDS = 300  # of ended runs that are looked at again, since clocks differ
BACKOFF = 4


class Attempts:
    """One tick's view of a recipe's ledger. Work that the tick does not ask about is done, and is forgotten."""

    def __init__(self, pipeline: Pipeline, instance: dg.DagsterInstance) -> None:
        self._pipeline, self._instance, self._settings = pipeline, instance, pipeline.recipe.automation
        self._before, self._now = read_retry_state(pipeline.store, pipeline.recipe), time.time()
        since = (self._now // WINDOW_SECONDS - 1) * WINDOW_SECONDS
        ended = queries.ended_since(instance, pipeline.recipe, _shareable_assets(pipeline), self._before.since or since)
        counted = sorted(run.run_id for run in ended)
        known = set(self._before.counted if self._before.since else counted)
        self.ended = [run for run in reversed(ended) if run.run_id not in known]
        self.ledger = self._before.model_copy(
            update={"since": since, "counted": counted, "troubles": {}, "listings": {}}
        )

    def failed_before(self, key: str) -> bool:
        return key in self._before.troubles

    def count(self, key: str, work: FailureRecord, blamed: list[dg.DagsterRun]) -> int:
        """Say that work is missing, and which of the newly ended runs should have done it. Returns its attempts."""
        trouble = self._before.troubles.get(key, work)
        if work.reached > trouble.reached:  # a draft that trains for days may be preempted any number of times
            trouble = work
        if blamed:
            error = queries.why_it_failed(self._instance, blamed[-1])
            trouble = trouble.model_copy(
                update={"attempts": trouble.attempts + len(blamed), "at": self._now, "error": error}
            )
        if trouble.attempts:
            self.ledger.troubles[key] = trouble
        return trouble.attempts

    def allows(self, key: str) -> bool:
        """Whether work that was counted may be tried now."""
        if not (trouble := self.ledger.troubles.get(key)):
            return True
        if trouble.attempts >= self._settings.max_attempts:
            return False
        return self._now - trouble.at >= self._settings.retry_seconds * BACKOFF ** min(trouble.attempts - 1, 4)

    def has_settled(self, source: str, signature: str) -> bool:
        """Whether the files have been as they are for long enough. File times would not tell: copies keep them."""
        seen, since = self._before.listings.get(source, ("", 0.0))
        since = since if seen == signature else self._now
        self.ledger.listings[source] = (signature, since)
        return self._now - since >= self._settings.settle_seconds

    def save(self) -> None:
        if self.ledger != self._before:
            self._pipeline.store.replace(retry_state_path(self._pipeline.recipe), self.ledger)


def _shareable_assets(pipeline: Pipeline) -> set[dg.AssetKey]:
    stages = ["source", *data_stage_names(pipeline.recipe)]
    return {keys.asset_key(stage, pipeline.recipe, source) for stage in stages for source in pipeline.sources}
