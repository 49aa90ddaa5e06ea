"""Which of a recipe's versions is released, and why. Importing this loads no torch.

Each decision is a numbered record that holds the whole pointer, and the highest stands. A number is published
only if it is free, so a gate and a rollback cannot overwrite each other, and nothing needs a rename.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from hs_assets.registry.versions import Version, natural
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Record, Store
from hs_assets.utils.errors import UserError

KEPT = 3  # of the last released drafts
ROLLBACKS = 32  # in a row


class Comparison(BaseModel):
    """Two drafts' acceptance lengths on the same prompts."""

    on: str
    prompts: int
    candidate: float
    released: float
    p: float  # the chance of such a loss between equal drafts, times the number of comparisons
    worse: bool
    against: str | None = None  # the version that `released` is the figure of. None in older records: `Pointer.against`
    answers: int | None = None  # that the target wrote to those prompts. None where the dataset's answers were scored
    interval: list[float] | None = None  # the one-sided 95% bounds of candidate / released - 1
    unproven: bool = False  # neither shown to be worse, nor shown to be no worse


class Pointer(Record):
    released: str | None = None  # a version
    draft: str | None = None  # the store path of its draft
    earlier: list[str] = Field(default=[])  # the versions that rollbacks return to, the next one last
    withdrawn: list[str] = Field(default=[])  # the drafts that were rolled back

    # The decision that left it so.
    version: str = ""
    gate: str | None = None  # the fingerprint of what the gate went by. None if it was not asked.
    passed: bool = True
    why: str = ""
    against: str | None = None
    comparisons: list[Comparison] = Field(default=[])
    best: dict[str, str] = Field(default={})  # if it passed: by dataset, the released version with the best figure
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def line(self) -> list[str]:
        """The versions that were released and not rolled back, oldest first."""
        return [*self.earlier, self.released] if self.released else []


class Releases:
    """The decisions on these versions of a recipe. `misfit` says why a version's draft must not be released."""

    def __init__(
        self,
        store: Store,
        recipe: str,
        versions: list[Version],
        misfit: Callable[[Version], str | None] = lambda version: None,
    ) -> None:
        self._store, self._folder, self._misfit = store, f"releases/{recipe}", misfit
        self.versions = {version.name: version for version in versions}
        self._read()

    @property
    def pointer(self) -> Pointer:
        return self.decisions[-1] if self.decisions else Pointer()

    @property
    def released(self) -> Version | None:
        return self.versions.get(self.pointer.released or "")

    def last_decision(self, version: str) -> Pointer | None:
        return next((decision for decision in reversed(self.decisions) if decision.version == version), None)

    def kept(self, start: str | None = None) -> set[str]:
        """The store paths of the drafts that servers may be loading, a rollback returns to or training starts from."""
        served = dict.fromkeys(decision.draft for decision in reversed(self.decisions) if decision.draft)
        line = dict.fromkeys(self.draft_path(name) for name in reversed(self.pointer.line) if name in self.versions)
        paths: set[str | None] = {*list(served)[:KEPT], *list(line)[:KEPT]}
        paths |= {self.draft_path(name) for name in self.versions if name.lstrip("v0") == (start or "").lstrip("v0")}
        for decision in filter(None, map(self.gate_decision, self.pointer.line[-KEPT:])):  # the gate scores these again
            paths |= {self.draft_path(name) for name in decision.best.values() if name in self.versions}
        for newest in list(self.versions.values())[-1:]:
            refresh = newest.inputs.refresh
            paths |= {self.draft_path(newest.name), newest.inputs.start, refresh.parent if refresh else None}
        return set(filter(None, paths))

    def gate_decision(self, version: str, gate: str | None = None) -> Pointer | None:
        """The gate's last decision on a version, or the one that went by this fingerprint."""
        own = (decision for decision in reversed(self.decisions) if decision.version == version and decision.gate)
        return next((decision for decision in own if gate in (None, decision.gate)), None)

    def after(self, line: list[str], **decision: Any) -> Pointer:
        """The pointer at the end of a line of versions."""
        draft = self.draft_path(line[-1]) if line else None
        state = {"released": line[-1] if line else None, "draft": draft, "earlier": line[-ROLLBACKS - 1 : -1]}
        return Pointer.model_validate(state | {"withdrawn": self.pointer.withdrawn} | decision)

    def draft_path(self, version: str) -> str:
        return self.versions[version].inputs.draft(self._store).path

    def decide(self, decision: Callable[[], Pointer]) -> Pointer:
        """Asks again if another process has decided something meanwhile."""
        while True:
            if (mine := decision()) in self.decisions:
                return mine
            mine = self._fitting(mine)
            standing = self._store.publish(f"{self._folder}/{self._next:06d}.json", mine)
            self._read()
            if standing == mine:
                return mine

    def _fitting(self, decision: Pointer) -> Pointer:
        """Refuse to release a draft that does not fit the target. A withdrawal that would do so leaves no release."""
        if decision.released is None or decision.released == self.pointer.released:
            return decision
        if not (why := self._misfit(self.versions[decision.released])):
            return decision
        if decision.passed:
            raise UserError(
                f"{decision.released} cannot be released: {why}. Choose another version with `hs-assets release` and "
                "`--set VERSION`, or put the earlier target back in the recipe and run it."
            )
        return decision.model_copy(update={"released": None, "draft": None, "earlier": []})

    def _read(self) -> None:
        names = sorted((name for name in self._store.names(self._folder) if name.endswith(".json")), key=natural)
        names = [name for name in names if name.removesuffix(".json").isdecimal()]
        found = self._store.each(lambda name: self._store.read(f"{self._folder}/{name}", Pointer), names)
        self.decisions = [decision for decision in found if decision and decision.version in self.versions]
        self._next = int(names[-1].removesuffix(".json")) + 1 if names else 1


def last_reports(store: Store, recipe: str) -> dict[str, Artifact]:
    """By version, what the release stage last wrote, under whatever settings."""
    names = store.names(f"reports/{recipe}")
    reports = {name: Artifact(store, f"reports/{recipe}/{name}") for name in names}
    manifests = zip(names, store.each(Artifact.committed, reports.values()), strict=True)
    written = sorted((manifest.facts["time"], name) for name, manifest in manifests if manifest)
    return {name.partition("-")[0]: reports[name] for _, name in written}
