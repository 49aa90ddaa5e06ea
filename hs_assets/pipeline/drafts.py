"""Describes a recipe's trained drafts, for `status`, the reports and the UI. It reads no model and no data."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.results import predicted_evaluation, served_evaluation
from hs_assets.registry.eval_reports import EvaluationReport, last_report
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.releases import last_reports
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.store.store import Store
from hs_assets.target.pin import Target, pinned_target
from hs_assets.utils.errors import UserError

# What `released_for` returns.
CURRENT_WEIGHTS = "these weights"
EARLIER_WEIGHTS = "earlier weights"
ANOTHER_TARGET = "another target"
UNKNOWN_WEIGHTS = "unknown"

GATE_FIELDS = {"passed", "why", "against", "comparisons", "time"}  # of a decision, in a draft's description


class Drafts:
    """A recipe's versions, with the draft, evaluation and report of each."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._store = pipeline.store
        self._reports = last_reports(pipeline.store, pipeline.recipe.name)
        self.releases = pipeline.releases()

    @cached_property
    def target(self) -> Target | None:
        """The recipe's target, if a run has pinned it."""
        return pinned_target(self._pipeline.recipe, self._store)

    def released_folder(self) -> str | None:
        """Return where servers find the released draft, if the store holds one."""
        version = self.releases.released
        if not version:
            return None
        draft = version.inputs.draft(self._store)
        return self._store.url(draft.folder()) if draft.committed() else None

    def describe(self, version: Version) -> dict[str, Any]:
        """Return an entry of `drafts` in `status --json`. The version's draft must be committed."""
        spec = version.inputs
        draft = spec.draft(self._store)
        folder = self._store.url(draft.folder())
        damage = draft.damage_errors()
        _, evaluation = evaluation_of(self._pipeline, spec)
        metrics = evaluation.describe(self._pipeline.recipe, self._target_to_serve(version, folder), folder)
        if damage:
            metrics["problems"] = [*metrics["problems"], str(damage[0])]
        decision = self.releases.gate_decision(version.name)
        report = self.report_of(version)
        report_folder = self._store.url(report.folder()) if report else None
        return {
            "version": version.name,
            "path": folder,
            "released": self.releases.pointer.released == version.name and not damage,
            "rolled_back": draft.path in self.releases.pointer.withdrawn,
            "parent": version.parent,
            "new_rows": spec.refresh.new_rows if spec.refresh else None,
            "adapted": spec.adaptation is not None,
            **metrics,
            "out_of_memory": len(draft.manifest().facts.get("out_of_memory", ())),
            "gate": decision.model_dump(mode="json", include=GATE_FIELDS) if decision else None,
            "card": f"{report_folder}/{paths.CARD_FILE}" if report else None,
            "report": f"{report_folder}/{paths.REPORT_FILE}" if report else None,
        }

    def report_of(self, version: Version) -> Artifact | None:
        """Return the report that the release stage last wrote for the version, if any."""
        return self._reports.get(version.name)

    def _target_to_serve(self, version: Version, folder: str) -> Target | None:
        """Return the target for a version's serving line, or None if it gets no line."""
        if self.releases.pointer.released == version.name:  # it serves a fine-tune until an adaptation is released
            fits = self.target and not misfit(self._store, version.inputs, TargetTraits.of_pin(self.target.pin))
            return self.target if fits else None
        if "://" in folder:  # a command for a draft in a bucket copies the released one
            return None
        return self.target if self.target and self.target.pin.weights == version.inputs.states.weights else None


def released_for(pipeline: Pipeline) -> str | None:
    """Return how the released draft's target relates to the recipe's target, or None if no draft is released."""
    version = pipeline.releases().released
    if not version:
        return None
    target = None
    with suppress(UserError):  # a serving machine need not have the target where the recipe says
        target = pinned_target(pipeline.recipe, pipeline.store)
    if not target:
        return UNKNOWN_WEIGHTS
    if target.pin.weights == version.inputs.states.weights:
        return CURRENT_WEIGHTS
    if misfit(pipeline.store, version.inputs, TargetTraits.of_pin(target.pin)):
        return ANOTHER_TARGET
    return EARLIER_WEIGHTS


def evaluation_of(pipeline: Pipeline, spec: DraftSpec) -> tuple[Manifest | None, EvaluationReport]:
    """Return the manifest of a draft's evaluation, if one counts as done, and the best report that there is.

    The latest result from vLLM, even a failure, takes precedence over a prediction that was made without it. A run
    evaluates only the newest version, so an older one's report may have other settings than the recipe has now.
    """
    if served := served_evaluation(pipeline, spec).committed():
        return served, EvaluationReport.model_validate(served.facts)
    last_served = last_report(pipeline.store, spec)
    if last_served and last_served.problems:
        return None, last_served
    predicted = predicted_evaluation(pipeline, spec).committed()
    if last_served:
        return predicted, last_served
    shown = predicted or _latest_evaluation(pipeline.store, spec)
    return predicted, EvaluationReport.model_validate(shown.facts if shown else {})


def _latest_evaluation(store: Store, spec: DraftSpec) -> Manifest | None:
    """Return the manifest of the draft's latest evaluation, under whatever settings."""
    folder = paths.evaluation.folder()
    names = [name for name in store.names(folder) if name.startswith(spec.fingerprint)]
    ours = [f"{folder}/{name}" for name in names if not name.endswith(".json")]
    ages = {path: age for path in ours if (age := store.age(f"{path}/{paths.MANIFEST}")) is not None}
    return Artifact(store, min(ages, key=ages.__getitem__)).committed() if ages else None
