"""Where a version's evaluation and report belong in the store, as the recipe stands today."""

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.secrets import without_secrets

ANSWER_KEYS = {"samples", "max_tokens", "temperature", "top_p"}  # of `evaluation`, which decide what is answered


def served_evaluation(pipeline: Pipeline, spec: DraftSpec) -> Artifact:
    """Return a draft's evaluation in vLLM. Its settings are the recipe's, so changing them trains nothing."""
    keys = {*ANSWER_KEYS, "concurrency", "draft_lengths"}
    settings = pipeline.recipe.evaluation.model_dump(include=keys, exclude_none=True)
    arguments, _ = pipeline.recipe.engine_args("evaluation")
    # Credentials are left out, so that a new access token evaluates nothing again.
    settings_hash = fingerprint(settings, without_secrets(arguments), _prompts_digest(pipeline))
    return Artifact(pipeline.store, paths.evaluation_with_settings(spec.fingerprint, settings_hash))


def predicted_evaluation(pipeline: Pipeline, spec: DraftSpec) -> Artifact:
    """Return a draft's evaluation without vLLM. One that scored the dataset's answers, as in format 1, still counts."""
    plain = spec.evaluation(pipeline.store)
    settings = pipeline.recipe.evaluation.model_dump(include=ANSWER_KEYS, exclude_none=True)
    if not settings and not pipeline.prompts:
        return plain
    manifest = plain.committed()
    if manifest and "measured_on" not in manifest.facts:
        return plain
    settings_hash = fingerprint("predicted", settings, _prompts_digest(pipeline))
    return Artifact(pipeline.store, paths.evaluation_with_settings(spec.fingerprint, settings_hash))


def wanted_evaluation(pipeline: Pipeline, spec: DraftSpec) -> Artifact:
    """Return the served evaluation if it exists or this machine can make it, and otherwise the predicted one."""
    served = served_evaluation(pipeline, spec)
    return served if served.committed() or pipeline.serves() else predicted_evaluation(pipeline, spec)


def acceptable_evaluations(pipeline: Pipeline, spec: DraftSpec, runs_here: bool) -> list[Artifact]:
    """Return the evaluations of which any one is enough. Only the machine that evaluates knows whether it has vLLM."""
    if runs_here:
        return [wanted_evaluation(pipeline, spec)]
    if pipeline.recipe.evaluation.serve:
        return [served_evaluation(pipeline, spec)]
    return [served_evaluation(pipeline, spec), predicted_evaluation(pipeline, spec)]


def gate_fingerprint(pipeline: Pipeline, evaluation: Artifact) -> str:
    """Return a fingerprint of the gate's inputs. The released draft is left out, so a rollback reruns no gate."""
    settings = pipeline.recipe.release.model_dump(include={"samples", "tolerance", "min_length"}, exclude_unset=True)
    return fingerprint(evaluation.path, settings, _prompts_digest(pipeline))


def report_artifact(pipeline: Pipeline, version: Version, evaluation: Artifact) -> Artifact:
    """Return the result of the release stage. Its path changes with `release.push`, so a new place is pushed to."""
    settings = pipeline.recipe.release
    gate = gate_fingerprint(pipeline, evaluation)
    settings_hash = fingerprint(gate, settings.push, settings.push and settings.private)
    return Artifact(pipeline.store, paths.report(pipeline.recipe.name, version.name, settings_hash))


def is_report_current(pipeline: Pipeline, version: Version, evaluation: Artifact) -> bool:
    """Return whether the report is committed, names the folder that holds the draft now, and has its decision."""
    report = report_artifact(pipeline, version, evaluation).committed()
    draft = version.inputs.draft(pipeline.store).committed()
    if not report or not draft or report.facts["draft"] != draft.writer:
        return False
    return pipeline.releases().standing_decision(version.name, gate_fingerprint(pipeline, evaluation)) is not None


def _prompts_digest(pipeline: Pipeline) -> str | None:
    return pipeline.prompts.digest if pipeline.prompts else None
