"""Everything that a version's model card and report are made from. None of it is the text of a row or a prompt."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from hs_assets.pipeline.drafts import Drafts, evaluation_of
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names
from hs_assets.pipeline.rows import row_summary
from hs_assets.registry.groups import ALL_PROMPTS, GIVEN_PROMPTS, category_group, dataset_group
from hs_assets.registry.releases import Releases
from hs_assets.registry.serving_lines import NO_LINES, serving_lines
from hs_assets.registry.speeds import fastest
from hs_assets.registry.tables import dataset_table, length_table, reported_lengths
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.release.advice import advise, served_speeds, state_of
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.store.store import Record
from hs_assets.utils.secrets import redact, without_secrets

if TYPE_CHECKING:
    import pandas as pd

RESULTS_FILE = "findings.json"
CHARTED_VERSIONS = 24


class Cost(BaseModel):
    """What one stage took to do its part of a version."""

    stage: str
    seconds: float
    tokens: int
    bytes: int


class GateResults(Record):
    """A version's metrics, rows and costs on the day on which it came before the gate."""

    groups: dict[str, dict[str, Any]] = Field(default={})  # the evaluation's metrics, by group of prompts
    measured_on: str = "held-out samples, at every token of their stored answers"  # where format 1 does not say
    rows: dict[str, Any] = Field(default={})  # the counts that `status` gave
    costs: list[Cost] = Field(default=[])

    @property
    def lengths(self) -> dict[str, float]:
        """The acceptance length of each group."""
        return {group: metrics["length"] for group, metrics in self.groups.items()}


def collect_results(pipeline: Pipeline, version: Version) -> GateResults:
    """Return a version's metrics, rows and costs as the store has them now."""
    evaluation, report = evaluation_of(pipeline, version.inputs)
    return GateResults(
        groups=_groups(report.figures, bool(pipeline.prompts)),
        measured_on=report.basis or "",
        rows={name: value for name, value in row_summary(pipeline).items() if not name.endswith("examples")},
        costs=_costs(pipeline, version, evaluation),
    )


def template_context(
    pipeline: Pipeline, version: Version, results: GateResults | None = None, served_from: str | None = None
) -> dict[str, Any]:
    """Return the variables of the templates. `served_from` replaces the draft's folder in the serving commands.

    Without `results`, it takes those of the version's stored report, or else collects them.
    """
    drafts = Drafts(pipeline)
    inputs = version.inputs
    target = pipeline.target
    draft = drafts.describe(version)
    results = results or _stored_results(drafts, version) or collect_results(pipeline, version)

    best = fastest(draft["speeds"])
    length = best["draft_length"] if best else inputs.settings.steps
    loads = served_speeds(draft["speeds"], draft["serving_options"])
    state = state_of(drafts.releases, version.name)
    refused = bool(draft["gate"]) and not draft["gate"]["passed"] and not draft["released"]
    same_target = target.pin.weights == inputs.states.weights
    lines = NO_LINES
    if same_target and not refused:
        method = draft["method"] or inputs.settings.type
        overrides = draft["hf_overrides"]
        options = draft["serving_options"]
        lines = serving_lines(pipeline.recipe, target, method, draft["path"], length, overrides, served_from, options)
    return {
        "recipe": pipeline.recipe.name,
        "method": inputs.settings.type,
        "target": redact(pipeline.recipe.target.model) if same_target else "an earlier target",
        "revision": target.pin.commit if same_target else None,
        "weights": inputs.states.weights,
        "draft": draft,
        "best": best,
        "loads": loads,
        "state": state,
        "is_stored": False,
        "advice": advise(draft, state, drafts.releases.pointer.released, loads),
        "sample": evaluation_of(pipeline, inputs)[1].sample,
        "training": inputs.draft(pipeline.store).manifest().facts,
        "results": results,
        "first_group": 1 if len(results.groups) == 2 else 0,  # in tables, "all prompts" would repeat a lone dataset
        "history": _history(drafts.releases, version, results),
        "ever_released": {decision.released for decision in drafts.releases.decisions},
        "datasets": dataset_table(pipeline.store, inputs),
        "settings": _settings(inputs),
        "refused": refused,
        **lines,
    }


def _costs(pipeline: Pipeline, version: Version, evaluation: Manifest | None) -> list[Cost]:
    """Return what the version's own stages took, and the chunks that its parent lacked."""
    inputs = version.inputs
    digests = {chunk.digest for chunk in inputs.chunks}
    parent = next((other for other in pipeline.versions() if other.name == version.parent), None)
    if parent and parent.inputs.states.weights == inputs.states.weights:
        digests -= {chunk.digest for chunk in parent.inputs.chunks}

    manifests: dict[str, list[Manifest | None]] = {}
    for stage in data_stage_names(pipeline.recipe)[1:]:  # the first only reads the source
        artifacts = [pipeline.artifact(stage, digest) for digest in digests]
        manifests[stage] = pipeline.store.each(Artifact.committed, artifacts)
    if not inputs.refresh or inputs.refresh.new_rows:  # or else the draft is its parent's
        manifests["draft"] = [inputs.draft(pipeline.store).committed()]
    manifests["evaluation"] = [evaluation]
    return [_cost(stage, list(filter(None, found))) for stage, found in manifests.items() if any(found)]


def _cost(stage: str, manifests: list[Manifest]) -> Cost:
    return Cost(
        stage=stage,
        seconds=sum(manifest.seconds for manifest in manifests),
        tokens=sum(manifest.facts.get("tokens", 0) for manifest in manifests),
        bytes=sum(manifest.bytes for manifest in manifests),
    )


def _groups(metrics: dict[str, Any] | None, has_given_prompts: bool) -> dict[str, dict[str, Any]]:
    """Return an evaluation's metrics by group: all prompts, and then each dataset or category."""
    if not metrics:
        return {}
    categories = metrics.get("categories", {})
    groups = {ALL_PROMPTS: {name: value for name, value in metrics.items() if name != "categories"}}
    for category, counted in categories.items():
        if not has_given_prompts:
            groups[dataset_group(category)] = counted
        elif len(categories) > 1:
            groups[category_group(category)] = counted
        else:
            groups[GIVEN_PROMPTS] = counted
    return groups


def _stored_results(drafts: Drafts, version: Version) -> GateResults | None:
    report = drafts.report_of(version)
    return GateResults.model_validate_json(report.read(RESULTS_FILE)) if report else None


def _history(releases: Releases, version: Version, results: GateResults) -> "pd.DataFrame":
    """Return the acceptance lengths of this version and of those just before it, by version and group."""
    names = list(releases.versions)
    earlier = names[: names.index(version.name)][-(CHARTED_VERSIONS - 1) :]
    return length_table(reported_lengths(releases, earlier) | {version.name: results.lengths})


def _settings(inputs: DraftSpec) -> dict[str, Any]:
    """Return the settings that the draft was made with, by their recipe keys."""
    draft = inputs.settings.model_dump(exclude_none=True)
    template_options = without_secrets(inputs.tokens.template_options)
    settings = {
        **{f"draft.{key}": value for key, value in draft.items()},
        "states.layers": inputs.states.layers,
        "states.codec": inputs.states.codec,
        "tokens.max_length": inputs.tokens.max_length,
        "answers.regenerate": bool(inputs.tokens.answers),
        **{f"target.template_options.{key}": value for key, value in template_options.items()},
        "evaluation.validation_share": inputs.validation_share,
    }
    if inputs.refresh:
        settings["refresh.replay"] = inputs.refresh.replay
    return settings
