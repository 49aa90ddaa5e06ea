"""Which of a recipe's versions is released, and why.

Each decision is a numbered record that holds the whole release pointer, and the highest number is in force. A number
is published only if it is free, so the gate and a rollback cannot overwrite each other, and nothing needs a rename.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from hs_assets.registry.versions import Version, is_named, natural_order
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Record, Store
from hs_assets.utils.errors import UserError

KEPT_RELEASES = 3  # the last released drafts, which `gc` keeps
MAX_ROLLBACKS = 32  # in a row


class Comparison(BaseModel):
    """The acceptance lengths of a candidate and of a baseline on the same prompts."""

    on: str  # the group of prompts: see groups.py
    prompts: int
    candidate: float
    released: float  # the baseline's
    p: float  # the chance of such a loss between equal drafts, times the number of comparisons
    worse: bool
    against: str | None = None  # the baseline's version. None in older records, which have only `Pointer.against`
    answers: int | None = None  # that the target wrote to those prompts. None where the dataset's answers were scored
    interval: list[float] | None = None  # the one-sided 95% bounds of candidate / released - 1
    unproven: bool = False  # neither shown to be worse, nor shown to be no worse


class Pointer(Record):
    """The release pointer, with the decision that last set or confirmed it."""

    released: str | None = None  # a version
    draft: str | None = None  # the store path of its draft
    earlier: list[str] = Field(default=[])  # the versions that rollbacks return to, the next one last
    withdrawn: list[str] = Field(default=[])  # the drafts that were rolled back

    # The decision.
    version: str = ""
    gate: str | None = None  # the fingerprint of the gate's evidence and settings. None if the gate did not decide
    passed: bool = True
    why: str = ""
    against: str | None = None
    comparisons: list[Comparison] = Field(default=[])
    best: dict[str, str] = Field(default={})  # if it passed: by dataset, the released version that scored best
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def history(self) -> list[str]:
        """The versions that were released and not rolled back, oldest first."""
        return [*self.earlier, self.released] if self.released else []


class Releases:
    """The decisions on these versions of a recipe. `misfit` returns why a version's draft must not be released."""

    def __init__(
        self,
        store: Store,
        recipe: str,
        versions: list[Version],
        misfit: Callable[[Version], str | None] = lambda version: None,
    ) -> None:
        self.store = store
        self.recipe = recipe
        self.versions = {version.name: version for version in versions}
        self._misfit = misfit
        self._read_decisions()

    @property
    def pointer(self) -> Pointer:
        """The pointer that is in force."""
        return self.decisions[-1] if self.decisions else Pointer()

    @property
    def released(self) -> Version | None:
        return self.versions.get(self.pointer.released or "")

    def require_released(self) -> Version:
        """Return the released version, or raise an error that says why there is none."""
        if version := self.released:
            return version
        last = self.pointer
        why = f"{last.version} was refused. {last.why}" if last.why else "`hs-assets run` makes one."
        raise UserError(f"{self.recipe} has no released draft. {why}")

    def draft_path(self, version: str) -> str:
        """Return the store path of a version's draft."""
        return self.versions[version].inputs.draft(self.store).path

    def last_decision(self, version: str) -> Pointer | None:
        """Return the last decision on a version, whether the gate or a person made it."""
        return next((decision for decision in reversed(self.decisions) if decision.version == version), None)

    def gate_decision(self, version: str) -> Pointer | None:
        """Return the gate's last decision on a version."""
        return next((one for one in reversed(self.decisions) if one.version == version and one.gate), None)

    def standing_decision(self, version: str, gate: str) -> Pointer | None:
        """Return the gate's decision with this fingerprint, unless it has been overruled.

        A later decision of the gate overrules it, and so does a failure in vLLM. A decision by hand does not.
        """
        by_evidence = (one for one in reversed(self.decisions) if one.gate or not one.passed)
        last = next((one for one in by_evidence if one.version == version), None)
        return last if last and last.gate == gate else None

    def kept(self, start: str | None = None) -> set[str]:
        """Return the store paths of the drafts that `gc` must keep. `start` is the recipe's `draft.start`.

        These are the drafts that servers may be loading, that a rollback returns to, that the gate scores again and
        that training starts from.
        """
        served = dict.fromkeys(decision.draft for decision in reversed(self.decisions) if decision.draft)
        history = [name for name in reversed(self.pointer.history) if name in self.versions]
        rollback_targets = dict.fromkeys(map(self.draft_path, history))
        drafts: set[str | None] = {*list(served)[:KEPT_RELEASES], *list(rollback_targets)[:KEPT_RELEASES]}
        for name in self.pointer.history[-KEPT_RELEASES:]:
            if decision := self.gate_decision(name):
                drafts |= {self.draft_path(best) for best in decision.best.values() if best in self.versions}
        drafts |= {self.draft_path(name) for name in self.versions if is_named(name, start or "")}
        if self.versions:
            newest = list(self.versions.values())[-1]
            refresh = newest.inputs.refresh
            drafts |= {self.draft_path(newest.name), newest.inputs.start, refresh.parent if refresh else None}
        return {path for path in drafts if path}

    def after(self, history: list[str], **decision: Any) -> Pointer:
        """Return the pointer for this release history, whose last version is the released one. It writes nothing."""
        released = history[-1] if history else None
        state = {
            "released": released,
            "draft": self.draft_path(released) if released else None,
            "earlier": history[-MAX_ROLLBACKS - 1 : -1],
            "withdrawn": self.pointer.withdrawn,
        }
        return Pointer.model_validate(state | decision)

    def decide(self, make_decision: Callable[[], Pointer]) -> Pointer:
        """Publish a decision and return it. It is made again if another process has decided something meanwhile."""
        while True:
            decision = make_decision()
            if decision in self.decisions:
                return decision
            decision = self._without_misfit(decision)
            published = self.store.publish(paths.decision(self.recipe, f"{self._next_number:06d}"), decision)
            self._read_decisions()
            if published == decision:
                return decision

    def _without_misfit(self, decision: Pointer) -> Pointer:
        """Refuse to release a draft that does not fit the target. A withdrawal that would do so leaves no release."""
        if decision.released is None or decision.released == self.pointer.released:
            return decision
        why = self._misfit(self.versions[decision.released])
        if not why:
            return decision
        if decision.passed:
            raise UserError(
                f"{decision.released} cannot be released: {why}. Choose another version with `hs-assets release` and "
                "`--set VERSION`, or put the earlier target back in the recipe and run it."
            )
        return decision.model_copy(update={"released": None, "draft": None, "earlier": []})

    def _read_decisions(self) -> None:
        files = self.store.names(paths.decision.folder(self.recipe))
        stems = [file.removesuffix(".json") for file in files if file.endswith(".json")]
        numbers = sorted((stem for stem in stems if stem.isdecimal()), key=natural_order)
        found = self.store.each(lambda number: self.store.read(paths.decision(self.recipe, number), Pointer), numbers)
        self.decisions = [decision for decision in found if decision and decision.version in self.versions]
        self._next_number = int(numbers[-1]) + 1 if numbers else 1


def last_reports(store: Store, recipe: str) -> dict[str, Artifact]:
    """Return, by version, the report that the release stage wrote last, under whatever settings."""
    folder = paths.report.folder(recipe)
    reports = {name: Artifact(store, f"{folder}/{name}") for name in store.names(folder)}
    manifests = zip(reports, store.each(Artifact.committed, reports.values()), strict=True)
    oldest_first = sorted((manifest.facts["time"], name) for name, manifest in manifests if manifest)
    return {name.partition("-")[0]: reports[name] for _, name in oldest_first}
