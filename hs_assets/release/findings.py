"""All that a version's card and report are made from. None of it is a row's or a prompt's text."""

from typing import Any

from pydantic import BaseModel, Field

from hs_assets.pipeline.drafts import Drafts, evaluation_of
from hs_assets.pipeline.pipeline import Pipeline, data_stage_names
from hs_assets.pipeline.rows import row_summary
from hs_assets.registry.history import dataset_group
from hs_assets.registry.serving_lines import NO_LINES, serving_lines
from hs_assets.registry.speeds import fastest
from hs_assets.registry.versions import Version
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Record
from hs_assets.utils.secrets import redact, without_secrets

FINDINGS = "findings.json"
OVERALL, EARLIER, GIVEN = "all prompts", "earlier rows", "prompts"
SHIPPED = "the target's own head"
HISTORY = 24  # versions


class Cost(BaseModel):
    stage: str
    seconds: float
    tokens: int
    bytes: int


class Findings(Record):
    groups: dict[str, dict[str, Any]] = Field(default={})  # the evaluation's figures, overall and by category
    measured_on: str = "held-out samples, at every token of their stored answers"  # where format 1 does not say
    rows: dict[str, Any] = Field(default={})  # the counts that `status` gave on that day
    costs: list[Cost] = Field(default=[])


def category_group(category: str) -> str:
    """Return the name under which a category of `evaluation.prompts` is compared and reported."""
    return f"{GIVEN} {category:.40}"


def findings_of(pipeline: Pipeline, version: Version) -> Findings:
    """Return a version's figures, rows and costs. It pays for its own stages, and the chunks that its parent lacked."""
    inputs, parent = version.inputs, next((v for v in pipeline.versions() if v.name == version.parent), None)
    digests = {chunk.digest for chunk in inputs.chunks} - {c.digest for c in (parent.inputs.chunks if parent else ())}
    made = {
        stage: pipeline.store.each(Artifact.committed, [pipeline.artifact(stage, digest) for digest in digests])
        for stage in data_stage_names(pipeline.recipe)[1:]
    }
    made["draft"] = [] if inputs.refresh and not inputs.refresh.new_rows else [inputs.draft(pipeline.store).committed()]
    evaluation, report = evaluation_of(pipeline, inputs)
    made["evaluation"] = [evaluation]
    costs = [
        Cost(
            stage=stage,
            seconds=sum(manifest.seconds for manifest in done),
            tokens=sum(manifest.facts.get("tokens", 0) for manifest in done),
            bytes=sum(manifest.bytes for manifest in done),
        )
        for stage, manifests in made.items()
        if (done := list(filter(None, manifests)))
    ]
    rows = {name: value for name, value in row_summary(pipeline).items() if not name.endswith("examples")}
    groups = _groups(report.figures, bool(pipeline.prompts))
    return Findings(groups=groups, measured_on=report.basis or "", rows=rows, costs=costs)


def _groups(figures: dict[str, Any] | None, given_prompts: bool) -> dict[str, dict[str, Any]]:
    if not figures:
        return {}
    categories = figures.get("categories", {})
    groups = {OVERALL: {name: value for name, value in figures.items() if name != "categories"}}
    for category, counted in categories.items():
        if not given_prompts:
            groups[dataset_group(category)] = counted
        else:
            groups[category_group(category) if len(categories) > 1 else GIVEN] = counted
    return groups


def template_context(
    pipeline: Pipeline, version: Version, findings: Findings | None = None, served_from: str | None = None
) -> dict[str, Any]:
    """For the templates. `served_from` replaces the draft's folder in the serving line."""
    drafts, inputs, target = Drafts(pipeline), version.inputs, pipeline.target
    draft, stored = drafts.describe(version), drafts.report_of(version)
    findings = findings or (Findings.model_validate_json(stored.read(FINDINGS)) if stored else None)
    findings = findings or findings_of(pipeline, version)
    history = []
    names = list(drafts.releases.versions)
    for name in names[: names.index(version.name)][1 - HISTORY :]:
        if report := drafts.report_of(drafts.releases.versions[name]):
            history.append((name, report.manifest().facts["lengths"]))
    history.append((version.name, {name: own["length"] for name, own in findings.groups.items()}))
    datasets: dict[str, dict[str, float]] = {}
    for chunk in inputs.chunks:
        own = datasets.setdefault(chunk.dataset, {"rows": 0, "weight": chunk.weight})
        own["rows"] += chunk.rows - len(chunk.absent)
    best = fastest(draft["speeds"])
    length = best["draft_length"] if best else inputs.settings.steps
    at_best_length = [speed for speed in draft["speeds"] if speed["draft_length"] == length]
    method = draft["method"] or inputs.settings.type
    refused = bool(draft["gate"]) and not draft["gate"]["passed"] and not draft["released"]
    same_target = target.pin.weights == inputs.states.weights
    lines = serving_lines(pipeline.recipe, target, method, draft["path"], length, draft["hf_overrides"], served_from)
    settings = {f"draft.{key}": value for key, value in inputs.settings.model_dump(exclude_none=True).items()}
    settings |= {"states.layers": inputs.states.layers, "states.codec": inputs.states.codec}
    settings |= {"tokens.max_length": inputs.tokens.max_length, "answers.regenerate": bool(inputs.tokens.answers)}
    settings |= {
        f"target.template_options.{key}": value
        for key, value in without_secrets(inputs.tokens.template_options).items()
    }
    settings |= {"evaluation.validation_share": inputs.validation_share}
    settings |= {"refresh.replay": inputs.refresh.replay} if inputs.refresh else {}
    return {
        "recipe": pipeline.recipe.name,
        "method": inputs.settings.type,
        "target": redact(pipeline.recipe.target.model) if same_target else "an earlier target",
        "revision": target.pin.commit if same_target else None,
        "weights": inputs.states.weights,
        "draft": draft,
        "best": best,
        "worst": min(at_best_length, key=lambda speed: speed["speedup"], default=None),
        "sample": evaluation_of(pipeline, inputs)[1].sample,
        "training": inputs.draft(pipeline.store).manifest().facts,
        "findings": findings,
        "first_group": int(len(findings.groups) == 2),  # in tables: "all prompts" would only repeat a lone dataset
        "history": history,
        "ever_released": {decision.released for decision in drafts.releases.decisions},
        "datasets": dict(sorted(datasets.items())),
        "settings": settings,
        "refused": refused,
        **(lines if same_target and not refused else NO_LINES),
    }
