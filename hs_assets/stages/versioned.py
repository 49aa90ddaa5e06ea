"""The stages with one result for each version: draft, evaluation and release."""

from typing import Any

from hs_assets.drafts.preflight import check_method
from hs_assets.pipeline import results
from hs_assets.pipeline.drafts import Drafts, evaluation_of
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.releases import Releases, last_reports
from hs_assets.registry.versions import Version, checkpoint_steps
from hs_assets.release import gate
from hs_assets.stages.base import CheckResult, CheckSpec, Location, VersionedStage
from hs_assets.stages.chunked import TokensStage
from hs_assets.stages.requirements import require_engine, require_servable, require_vllm_to_serve
from hs_assets.stages.worker import Worker
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact, Manifest
from hs_assets.utils.errors import CheckFailed

NO_RELEASE = "none"


class DraftStage(VersionedStage):
    """Trains a version's draft."""

    name = "draft"
    description = "A trained draft, in a folder that vLLM and SGLang load."
    may_span_nodes = True

    def output(self, pipeline: Pipeline, version: Version) -> Artifact:
        return version.inputs.draft(pipeline.store)

    def stored_paths(self, pipeline: Pipeline) -> list[str]:
        return [paths.draft(name) for name in pipeline.store.names(paths.draft.folder())]

    def checkpoint_step(self, pipeline: Pipeline, version: Version) -> int:
        return max(checkpoint_steps(pipeline.store, version.inputs.fingerprint), default=0)

    def check_recipe(self, pipeline: Pipeline) -> None:
        check_method(pipeline.recipe, pipeline.target)
        require_servable(pipeline)

    def check_machine(self, pipeline: Pipeline) -> None:
        """Require the capture engine where no states are kept, since the trainer then runs it."""
        if pipeline.recipe.states.keep:
            return
        versions = pipeline.versions()
        is_trained = bool(versions and self.output(pipeline, versions[-1]).committed())
        if TokensStage().has_work(pipeline) or not is_trained:
            require_engine(pipeline, "states")

    def run(self, worker: Worker, pipeline: Pipeline, version: Version) -> tuple[Manifest, None]:
        return worker.draft(pipeline, version.inputs), None


class EvaluationStage(VersionedStage):
    """Measures a draft's acceptance on held-out prompts."""

    name = "evaluation"
    description = "The draft's acceptance length: predicted, and measured in vLLM where that is installed."
    check = CheckSpec("served_check", "vLLM accepts the tokens that the trainer predicts.")

    def output(self, pipeline: Pipeline, version: Version) -> Artifact:
        return results.wanted_evaluation(pipeline, version.inputs)

    def acceptable(self, pipeline: Pipeline, version: Version, runs_here: bool) -> list[Artifact]:
        return results.acceptable_evaluations(pipeline, version.inputs, runs_here)

    def stored(self, pipeline: Pipeline, versions: list[Version]) -> list[Manifest | None]:
        return pipeline.store.each(lambda version: evaluation_of(pipeline, version.inputs)[0], versions)

    def stored_paths(self, pipeline: Pipeline) -> list[str]:
        return [paths.evaluation(name) for name in pipeline.store.names(paths.evaluation.folder())]

    def check_machine(self, pipeline: Pipeline) -> None:
        require_vllm_to_serve(pipeline)

    def run(self, worker: Worker, pipeline: Pipeline, version: Version) -> tuple[Manifest, CheckResult]:
        try:
            manifest = worker.evaluation(pipeline, version.inputs)
        except CheckFailed:
            gate.withdraw_if_refuted(pipeline, version)
            raise
        if manifest.facts.get("served"):
            return manifest, CheckResult(True, f"{version.name}: vLLM did as predicted.")
        why = "evaluation.serve is false" if pipeline.recipe.evaluation.serve is False else "vLLM cannot run here"
        description = f"{version.name}: not run, because {why}. The acceptance length is only predicted."
        return manifest, CheckResult(False, description, is_warning=True)


class ReleaseStage(VersionedStage):
    """Decides whether a draft replaces the released one, and writes its report and its model card."""

    name = "release"
    description = "The gate's decision on a version, with its report and its model card."
    check = CheckSpec(
        "gate", "The draft is worth serving, and shown to be no worse than the best release on each dataset."
    )

    def output(self, pipeline: Pipeline, version: Version) -> Artifact:
        return results.report_artifact(pipeline, version, results.wanted_evaluation(pipeline, version.inputs))

    def acceptable(self, pipeline: Pipeline, version: Version, runs_here: bool) -> list[Artifact]:
        return [
            results.report_artifact(pipeline, version, evaluation)
            for evaluation in results.acceptable_evaluations(pipeline, version.inputs, runs_here)
            if results.is_report_current(pipeline, version, evaluation)
        ]

    def stored(self, pipeline: Pipeline, versions: list[Version]) -> list[Manifest | None]:
        reports = last_reports(pipeline.store, pipeline.recipe.name)
        return pipeline.store.each(
            lambda version: reports[version.name].committed() if version.name in reports else None, versions
        )

    def stored_paths(self, pipeline: Pipeline) -> list[str]:
        return []  # `is_lost` goes by the decision

    def is_lost(self, releases: Releases, version: str, result: Artifact | None) -> bool:
        return not releases.last_decision(version)

    def run(self, worker: Worker, pipeline: Pipeline, version: Version) -> tuple[Manifest, CheckResult]:
        manifest, decision = gate.release(pipeline, version, worker.answerer)
        verdict = "passed" if decision.passed else "is not released"
        comparisons = [comparison.model_dump() for comparison in decision.comparisons]
        description = f"{decision.version} {verdict}. {decision.why}"
        return manifest, CheckResult(decision.passed, description, metadata={"comparisons": comparisons})

    def metadata(self, pipeline: Pipeline, version: Version) -> dict[str, Any]:
        """Return what is released after the gate's decision and, under other names, the judged version's own files."""
        drafts = Drafts(pipeline)
        candidate = drafts.describe(version)
        return released_metadata(drafts) | {
            "candidate_acceptance_length": _acceptance_length(candidate),
            "candidate_path": Location(candidate["path"]),
            "report": candidate["report"] and Location(candidate["report"]),
            "model_card": candidate["card"] and Location(candidate["card"]),
        }


def released_metadata(drafts: Drafts) -> dict[str, Any]:
    """Return the released version, its acceptance length, how to serve it, and its folder, which deployments go by."""
    version = drafts.releases.released
    folder = drafts.released_folder()
    if not version or not folder:
        return {"released": drafts.releases.pointer.released or NO_RELEASE, "path": None}
    described = drafts.describe(version)
    return {
        "released": version.name,
        "acceptance_length": _acceptance_length(described),
        "serve_with_vllm": described["command"] or described["vllm_problem"],
        "serve_with_sglang": described["sglang_command"],
        "path": Location(folder),
    }


def _acceptance_length(described: dict[str, Any]) -> float | None:
    """Return the acceptance length that vLLM measured, or else the predicted one."""
    figures = described["served"] or described["predicted"]
    return figures["length"] if figures else None
