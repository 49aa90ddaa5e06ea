"""What the gate measured of a version, and all that its card and its report are made from."""

from typing import Any

from pydantic import BaseModel, Field

from hs_assets.evaluation.serving_lines import NO_LINES, serving_lines
from hs_assets.evaluation.timing import fastest
from hs_assets.pipeline import Pipeline, chunked_stages
from hs_assets.recipe.secrets import hide, public
from hs_assets.status import Drafts, evaluation_of, rows_of
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Record
from hs_assets.training.versions import Version

FINDINGS = "findings.json"
OVERALL, EARLIER = "all prompts", "earlier rows"
HISTORY = 24  # versions


class Answer(BaseModel):
    group: str
    row: tuple[str, int] | None  # its chunk's digest and its number there. None if it was generated for the gate.
    prompt: str
    spans: list[tuple[str, bool]]  # with whether the draft supplied it


class Cost(BaseModel):
    stage: str
    seconds: float
    tokens: int
    bytes: int


class Findings(Record):
    groups: dict[str, dict[str, Any]] = Field(default={})  # the candidate's acceptance
    answer: Answer | None = None
    rows: dict[str, Any] = Field(default={})  # as `status` gave them on that day
    costs: list[Cost] = Field(default=[])


def with_accounts(findings: Findings, pipeline: Pipeline, version: Version) -> Findings:
    """A version's cost is that of its own stages, and of the chunks that its parent lacked."""
    inputs, parent = version.inputs, next((v for v in pipeline.versions() if v.name == version.parent), None)
    digests = {chunk.digest for chunk in inputs.chunks} - {c.digest for c in (parent.inputs.chunks if parent else ())}
    made = {
        stage: pipeline.store.each(Artifact.committed, [pipeline.artifact(stage, digest) for digest in digests])
        for stage in chunked_stages(pipeline.recipe)[1:]
    }
    made["draft"] = [] if inputs.refresh and not inputs.refresh.new_rows else [inputs.draft(pipeline.store).committed()]
    made["evaluation"] = [evaluation_of(pipeline, inputs)[0]]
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
    return findings.model_copy(update={"rows": rows_of(pipeline), "costs": costs})


def facts_of(
    pipeline: Pipeline, version: Version, findings: Findings | None = None, served_from: str | None = None
) -> dict[str, Any]:
    """For the templates. `served_from` replaces the draft's folder in the serving line."""
    drafts, inputs, target = Drafts(pipeline), version.inputs, pipeline.target
    draft, stored = drafts.describe(version), drafts.report_of(version)
    findings = findings or (Findings.model_validate_json(stored.read(FINDINGS)) if stored else None)
    findings = findings or with_accounts(Findings(), pipeline, version)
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
    method, folder = draft["method"] or inputs.settings.type, served_from or draft["path"]
    same_target = target.pin.weights == inputs.states.weights
    lines = serving_lines(pipeline.recipe, target, method, folder, length, draft["hf_overrides"])
    settings = {f"draft.{key}": value for key, value in inputs.settings.model_dump(exclude_none=True).items()}
    settings |= {"states.layers": inputs.states.layers, "states.codec": inputs.states.codec}
    settings |= {"tokens.max_length": inputs.tokens.max_length, "answers.regenerate": bool(inputs.tokens.answers)}
    settings |= {
        f"target.template_options.{key}": value for key, value in public(inputs.tokens.template_options).items()
    }
    settings |= {"evaluation.validation_share": inputs.validation_share}
    settings |= {"refresh.replay": inputs.refresh.replay} if inputs.refresh else {}
    return {
        "recipe": pipeline.recipe.name,
        "method": inputs.settings.type,
        "target": hide(pipeline.recipe.target.model) if same_target else "an earlier target",
        "revision": target.pin.commit if same_target else None,
        "weights": inputs.states.weights,
        "draft": draft,
        "best": best,
        "training": inputs.draft(pipeline.store).manifest().facts,
        "findings": findings,
        "first_group": int(len(findings.groups) == 2),  # in tables: "all prompts" would only repeat a lone dataset
        "history": history,
        "ever_released": {decision.released for decision in drafts.releases.decisions},
        "datasets": dict(sorted(datasets.items())),
        "settings": settings,
        **(lines if same_target else NO_LINES),
    }
