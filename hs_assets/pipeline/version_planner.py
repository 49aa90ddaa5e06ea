"""Decides how what a recipe asks for is met: by the newest version, a refresh, an adaptation, or from scratch."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

from hs_assets.recipe import Recipe
from hs_assets.registry.adaptation import chunks_to_leave_out, needs_more_data, reported_length
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.history import refresh_lost_ground
from hs_assets.registry.refresh import count_rows, plan_refresh, rows_seen_by
from hs_assets.registry.releases import Releases
from hs_assets.registry.versions import Adaptation, DraftSpec, Refresh, Version
from hs_assets.store.artifacts import Artifact

# Given a chunk's digest and the fingerprint of its answers, it returns the rows that repeat an evaluation prompt.
Repeats = Callable[[str, str | None], Iterable[int]]


class PlannedVersion(NamedTuple):
    """A version that need not have been made yet."""

    inputs: DraftSpec
    parent: str | None  # the name of the version whose draft training starts from


class VersionPlanner:
    """Plans a recipe's next version."""

    def __init__(self, recipe: Recipe, releases: Releases, may_refresh: bool, repeats: Repeats) -> None:
        self._recipe = recipe
        self._releases = releases
        self._store = releases.store
        self._may_refresh = may_refresh
        self._repeats = repeats
        self.newest = next(reversed(releases.versions.values()), None)

    def due(self, requested: DraftSpec) -> PlannedVersion:
        """Return the version that meets the request. That is the newest one, for as long as it does."""
        requested = requested.leaving_out(())
        newest = self.newest
        if newest and _has_same_weights(newest, requested):
            if needs_more_data(self._releases, newest) and (larger := self._continued(requested, grows=True)):
                return larger
            if self._meets_request(newest, requested):
                return PlannedVersion(newest.inputs, newest.parent)
        return self._continued(requested, grows=False) or PlannedVersion(requested, None)

    def is_contaminated(self, version: Version) -> bool:
        """Return whether the version's draft has seen a row that repeats an evaluation prompt, or would inherit one.

        That includes rows that have left the recipe, until `gc` erases them.
        """
        if not self._recipe.evaluation.prompts:
            return False
        drafts = [version.inputs.draft(self._store), version.inputs.origin(self._store)]
        seen = rows_seen_by(next((draft for draft in drafts if draft and draft.is_whole()), None))
        answers = {spec.tokens.answers for spec in self._lineage(version)}  # other weights synthesize other prompts
        repeats = ((digest, row) for digest, one in product(seen, answers) for row in self._repeats(digest, one))
        return any(seen[digest] & (1 << row) for digest, row in repeats)

    def _lineage(self, version: Version) -> list[DraftSpec]:
        """Return the inputs of the version, and then those of its parent and of each further ancestor."""
        lineage = [version]
        while parent := self._releases.versions.get(lineage[-1].parent or ""):
            lineage.append(parent)
        return [one.inputs for one in lineage]

    def _meets_request(self, newest: Version, requested: DraftSpec) -> bool:
        """Return whether the newest version meets the request. A refresh must still be wanted, and possible."""
        if newest.inputs.request_hash != requested.request_hash:
            return False
        refresh = newest.inputs.refresh
        if not refresh:
            return True
        if not newest.inputs.is_from_0_1 and self.is_contaminated(newest):  # an upgrade must retrain nothing
            return False
        drafts = [newest.inputs.draft(self._store), Artifact(self._store, refresh.parent)]
        is_possible = any(draft.committed() for draft in drafts)
        is_wanted = refresh.replay == self._recipe.refresh.replay or newest == self._releases.released
        return self._may_refresh and is_possible and is_wanted

    def _continued(self, requested: DraftSpec, grows: bool) -> PlannedVersion | None:
        """Return the version that starts from the released draft, or None if training must start from scratch.

        With `grows`, the newest version is an adaptation that needs more data.
        """
        parent = self._releases.released
        if not parent or not self._may_refresh:
            return None
        if _has_same_weights(parent, requested):
            if parent.inputs.config_hash != requested.config_hash:
                return None
            if not grows:
                return self._refresh(parent, _without(requested, parent.inputs.left_out_digests))
        elif requested.draft(self._store).committed():
            return None  # a draft that is stored already, as after a return to earlier weights, needs no training
        elif earlier := self._released_earlier_for(requested):
            return self._refresh(earlier, _without(requested, earlier.inputs.left_out_digests))
        elif parent.inputs.training_hash != requested.training_hash:
            return None
        if misfit(self._store, parent.inputs, TargetTraits.of_inputs(requested)):
            return None
        adaptation, left_out = self._size_adaptation(parent, requested, grows)
        return self._refresh(parent, _without(requested, left_out).model_copy(update={"adaptation": adaptation}))

    def _released_earlier_for(self, requested: DraftSpec) -> Version | None:
        """Return the last version that was released with the requested weights and settings, if its draft is stored."""
        history = (self._releases.versions.get(name) for name in reversed(self._releases.pointer.history))
        alike = (one for one in history if one and one.inputs.config_hash == requested.config_hash)
        return next((version for version in alike if version.inputs.draft(self._store).is_whole()), None)

    def _refresh(self, parent: Version, asked: DraftSpec) -> PlannedVersion | None:
        """Return the spec as a refresh of the parent, or None if its rows or the gate's last decision rule that out."""
        refresh = plan_refresh(self._store, asked, self._lineage(parent), self._recipe.refresh.replay)
        if not refresh or self.is_contaminated(parent):
            return None
        if asked.adaptation:  # to other weights, every row is new
            refresh = Refresh(parent=refresh.parent, replay=refresh.replay, new_rows=count_rows(asked))
        was_tried = self.newest and _has_same_weights(self.newest, asked)
        if refresh.new_rows and was_tried and refresh_lost_ground(self._releases, self._recipe.release.tolerance):
            return None
        return PlannedVersion(asked.model_copy(update={"refresh": refresh}), parent.name)

    def _size_adaptation(self, parent: Version, requested: DraftSpec, grows: bool) -> tuple[Adaptation, set[str]]:
        """Return an adaptation, and the digests of the chunks that it leaves out. New chunks are never left out."""
        earlier = self.newest.inputs if self.newest and _has_same_weights(self.newest, requested) else None
        if not earlier or not earlier.adaptation:
            share = 1.0 if earlier else self._recipe.refresh.adapt_share  # that version has computed every chunk
            known = {chunk.digest for chunk in parent.inputs.leaving_out(()).chunks}
            goal = reported_length(self._releases, parent)
            return Adaptation(goal=goal), chunks_to_leave_out(requested, known, share)
        if not grows:
            return earlier.adaptation, earlier.left_out_digests
        # As many rows again as it has had so far.
        used = earlier.used_share
        left_out = chunks_to_leave_out(requested, earlier.left_out_digests, used / (1 - used))
        return earlier.adaptation, left_out


def _without(requested: DraftSpec, left_out: set[str]) -> DraftSpec:
    """Return the spec with these chunks left out. A dataset that has no others, since they were removed, keeps them."""
    represented = {chunk.dataset for chunk in requested.chunks if chunk.digest not in left_out}
    kept = {chunk.digest for chunk in requested.chunks if chunk.dataset not in represented}
    return requested.leaving_out(left_out - kept)


def _has_same_weights(version: Version, requested: DraftSpec) -> bool:
    return version.inputs.states.weights == requested.states.weights
