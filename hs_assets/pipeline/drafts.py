"""What the store holds for a recipe. It is read from manifests and listings alone: no model and no data."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.pipeline.results import predicted_evaluation, served_evaluation
from hs_assets.registry.eval_reports import EvaluationReport, last_report
from hs_assets.registry.fit import TargetTraits, misfit
from hs_assets.registry.releases import last_reports
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.target.pin import Target, pinned_target
from hs_assets.utils.errors import UserError

CARD, REPORT = "README.md", "report.html"
CURRENT_WEIGHTS, EARLIER_WEIGHTS = "these weights", "earlier weights"
ANOTHER_TARGET, UNKNOWN_WEIGHTS = "another target", "unknown"


def released_for(pipeline: Pipeline) -> str | None:
    """Return which weights the released draft was made for, against the recipe's target. None if none is released."""
    if not (version := pipeline.releases().released):
        return None
    target = None
    with suppress(UserError):  # a serving machine need not have the target where the recipe says
        target = pinned_target(pipeline.recipe, pipeline.store)
    if not target:
        return UNKNOWN_WEIGHTS
    if target.pin.weights == version.inputs.states.weights:
        return CURRENT_WEIGHTS
    return ANOTHER_TARGET if misfit(version.inputs, TargetTraits.of_pin(target.pin)) else EARLIER_WEIGHTS


class Drafts:
    """A recipe's versions, and what has become of each."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._store, self.releases = pipeline, pipeline.store, pipeline.releases()
        self._reports = last_reports(pipeline.store, pipeline.recipe.name)

    @cached_property
    def target(self) -> Target | None:
        return pinned_target(self._pipeline.recipe, self._store)

    def released_folder(self) -> str | None:
        """Return where servers find the released draft, if the store holds one."""
        version = self.releases.released
        if not version or not (draft := version.inputs.draft(self._store)).committed():
            return None
        return self._store.url(draft.folder())

    def describe(self, version: Version) -> dict[str, Any]:
        """For a version whose draft is committed."""
        draft, pointer, inputs = version.inputs.draft(self._store), self.releases.pointer, version.inputs
        folder, lost, report = self._store.url(draft.folder()), draft.damage_errors(), self.report_of(version)
        own_target = self.target if self.target and self.target.pin.weights == inputs.states.weights else None
        found = evaluation_of(self._pipeline, inputs)[1].describe(self._pipeline.recipe, own_target, folder)
        found["problems"] += [str(damage) for damage in lost[:1]]
        gate, written = self.releases.gate_decision(version.name), report and self._store.url(report.folder())
        return {
            "version": version.name,
            "path": folder,
            "released": pointer.released == version.name and not lost,
            "rolled_back": draft.path in pointer.withdrawn,
            "parent": version.parent,
            "new_rows": inputs.refresh and inputs.refresh.new_rows,
            **found,
            "out_of_memory": len(draft.manifest().facts.get("out_of_memory", ())),
            "gate": gate and gate.model_dump(mode="json", include={"passed", "why", "against", "comparisons", "time"}),
            "card": written and f"{written}/{CARD}",
            "report": written and f"{written}/{REPORT}",
        }

    def report_of(self, version: Version) -> Artifact | None:
        return self._reports.get(version.name)


def evaluation_of(pipeline: Pipeline, inputs: DraftSpec) -> tuple[Manifest | None, EvaluationReport]:
    """What vLLM last said of a draft outranks a prediction made without it."""
    if served := served_evaluation(pipeline, inputs).committed():
        return served, EvaluationReport.model_validate(served.facts)
    last = last_report(pipeline.store, inputs)
    if last and last.problems:
        return None, last
    offline = predicted_evaluation(pipeline, inputs).committed()
    return offline, last or EvaluationReport.model_validate(offline.facts if offline else {})
