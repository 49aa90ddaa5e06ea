"""Where a version's draft, evaluation and report belong in the store, as the recipe stands today."""

from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.registry.versions import DraftSpec, Version
from hs_assets.store.artifacts import Artifact
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.secrets import without_secrets


def served_evaluation(pipeline: Pipeline, inputs: DraftSpec) -> Artifact:
    """A draft's evaluation in vLLM. Its settings are the recipe's, so changing them trains nothing."""
    keys = {"samples", "max_tokens", "concurrency", "draft_lengths"}
    settings = pipeline.recipe.evaluation.model_dump(include=keys, exclude_none=True)
    arguments = without_secrets(pipeline.recipe.engine_args("evaluation")[0])  # so a new token evaluates nothing again
    how = fingerprint(settings, arguments, pipeline.prompts and pipeline.prompts.digest)
    return Artifact(pipeline.store, f"{inputs.evaluation(pipeline.store).path}-{how}")


def predicted_evaluation(pipeline: Pipeline, inputs: DraftSpec) -> Artifact:
    """Return a draft's evaluation without vLLM. One that scored the dataset's answers, as format 1 did, stands."""
    plain = inputs.evaluation(pipeline.store)
    settings = pipeline.recipe.evaluation.model_dump(include={"samples", "max_tokens"}, exclude_none=True)
    manifest = plain.committed()
    if not (settings or pipeline.prompts) or (manifest and "measured_on" not in manifest.facts):
        return plain
    how = fingerprint("predicted", settings, pipeline.prompts and pipeline.prompts.digest)
    return Artifact(pipeline.store, f"{plain.path}-{how}")


def wanted_evaluation(pipeline: Pipeline, inputs: DraftSpec) -> Artifact:
    """Where vLLM is, only a served evaluation will do."""
    served = served_evaluation(pipeline, inputs)
    return served if served.committed() or pipeline.serves() else predicted_evaluation(pipeline, inputs)


def gate_fingerprint(pipeline: Pipeline, evaluation: Artifact) -> str:
    """Of what the gate goes by. The released draft is no part of it: a rollback asks nothing."""
    settings = pipeline.recipe.release.model_dump(include={"samples", "tolerance", "min_length"}, exclude_unset=True)
    return fingerprint(evaluation.path, settings, pipeline.prompts and pipeline.prompts.digest)


def report_artifact(pipeline: Pipeline, version: Version, evaluation: Artifact) -> Artifact:
    """What the release stage leaves. A new place to push to runs it again."""
    settings = pipeline.recipe.release
    how = fingerprint(gate_fingerprint(pipeline, evaluation), settings.push, settings.push and settings.private)
    return Artifact(pipeline.store, f"reports/{pipeline.recipe.name}/{version.name}-{how}")


def outcome(pipeline: Pipeline, stage: str, version: Version) -> Artifact:
    """What this machine would make for a stage of a version."""
    draft = version.inputs.draft(pipeline.store)
    if stage == "draft":
        return draft
    evaluation = wanted_evaluation(pipeline, version.inputs)
    if stage == "evaluation":
        return evaluation
    report = report_artifact(pipeline, version, evaluation)
    # A report counts only with its decision, and for the folder that holds the draft now.
    written, trained = report.committed(), draft.committed()
    current = written and trained and written.facts["draft"] == trained.writer
    if current and pipeline.releases().gate_decision(version.name, gate_fingerprint(pipeline, evaluation)):
        return report
    return Artifact(pipeline.store, f"{report.path}-due")  # where nothing is ever written


def outcomes(pipeline: Pipeline, version: Version) -> dict[str, list[str]]:
    """By stage, the store paths of which any one will do. Only the pod that evaluates knows if it has vLLM."""
    evaluations = [served_evaluation(pipeline, version.inputs)]
    if not pipeline.recipe.evaluation.serve:
        evaluations.append(predicted_evaluation(pipeline, version.inputs))
    return {
        "draft": [version.inputs.draft(pipeline.store).path],
        "evaluation": [evaluation.path for evaluation in evaluations],
        "release": [report_artifact(pipeline, version, evaluation).path for evaluation in evaluations],
    }
