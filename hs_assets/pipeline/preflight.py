"""The mistakes that can be found before work is spent: in the recipe, on this machine and in the rows."""

import uuid
from collections.abc import Collection

from hs_assets.conversations.catalog import last_snapshot
from hs_assets.drafts.mtp.layouts import refuse_unserved
from hs_assets.engines.vllm.runtime import vllm_installed
from hs_assets.engines.vllm.support import expected_support
from hs_assets.pipeline.pipeline import Pipeline, chunked_stages, unskipped
from hs_assets.pipeline.status import REPEAT, SKIPPED, account_for
from hs_assets.store.store import Record
from hs_assets.tokens.tokenizer import Sampler
from hs_assets.training.trackers import require_trackers
from hs_assets.utils.errors import UserError

CPU_PARAMETERS = 2e9  # a larger target is run on a CPU only where the recipe says so


def check_recipe(pipeline: Pipeline, stages: Collection[str]) -> None:
    """Pin all that the recipe takes from outside, so that a mistake in it shows now. Any machine may do this."""
    pipeline.read_prompts()
    pipeline.start()
    require_trackers(pipeline.recipe)
    if "tokens" in stages or ("answers" in stages and pipeline.recipe.answers.regenerate):
        _ = pipeline.states
    if "draft" in stages:
        refuse_unserved(pipeline.recipe, pipeline.target)
        _require_servable(pipeline)


def _require_servable(pipeline: Pipeline) -> None:
    """Refuse a target and method that vLLM cannot serve, unless the recipe says that it will not serve there."""
    recipe = pipeline.recipe
    if recipe.evaluation.serve is False:
        return
    support = expected_support(pipeline.target, recipe.target.dtype, *recipe.engine_args("evaluation"))
    reason = support.cannot_run if recipe.draft.type == "mtp" else support.cannot_give_states
    if reason:
        raise UserError(
            f"{recipe.file}: {reason}, so it could not serve a draft of type {recipe.draft.type} for "
            f"{recipe.target.model}. If another server will, set `evaluation: {{serve: false}}`. "
            "docs/targets.md lists other ways out."
        )


def preflight(pipeline: Pipeline, stages: Collection[str]) -> None:
    """What this machine lacks. A finished stage needs nothing, so its results can be taken to a smaller machine."""
    recipe, probe = pipeline.recipe, f"probes/{uuid.uuid4().hex}.json"
    pipeline.store.publish(probe, Record())
    pipeline.store.delete(probe)
    for source in pipeline.sources:
        source.signature()
    chunked = chunked_stages(recipe)
    left = [stage for stage in chunked if stage in stages and stage != "conversations" and _is_left(pipeline, stage)]
    if "answers" in left or "tokens" in left:
        Sampler.load(pipeline.target, pipeline.tokens)
    if "states" not in chunked and "draft" in stages and (left or not _is_trained(pipeline)):
        left.append("states")  # the trainer will run the engine
    for stage in left:
        require_engine(pipeline, stage)
    if "evaluation" in stages and recipe.evaluation.serve and not vllm_installed():
        raise UserError(f"{recipe.file}: evaluation.serve is true, but vLLM is not installed. Install it.")


def require_engine(pipeline: Pipeline, stage: str) -> None:
    """Refuse a machine on which the stage cannot run the target."""
    if stage == "states" or (stage == "answers" and not pipeline.recipe.answers.url):
        _require_vllm(pipeline, stage)
        _require_gpu(pipeline, stage)


def require_rows(pipeline: Pipeline) -> None:
    """After a stage that drops rows, and before the next."""
    for source in pipeline.sources:
        account, _ = account_for(pipeline, source)
        if not account.kept:
            mend = "Raise tokens.max_length if prompts are too long, or mend what the chat template refuses."
            if "no answer" in account.dropped and not pipeline.recipe.answers.regenerate:
                mend = "Set `answers: {regenerate: true}` to let the target write the answers."
            elif SKIPPED in account.dropped:
                mend = f"Take a chunk out of datasets.{source.label}.skip_chunks."
            elif REPEAT in account.dropped:
                mend = "Give evaluation.prompts that are not the training data, or leave that key out."
            raise UserError(
                f"Dataset '{source.label}' has no usable row in {source.location}: {account.explain()}. {mend}"
            )


def _is_left(pipeline: Pipeline, stage: str) -> bool:
    return any(
        not (snapshot := last_snapshot(source, pipeline.store))
        or not all(pipeline.artifact(stage, chunk.digest).committed() for chunk in unskipped(source, snapshot))
        for source in pipeline.sources
    )


def _is_trained(pipeline: Pipeline) -> bool:
    return any(newest.inputs.draft(pipeline.store).committed() for newest in pipeline.versions()[-1:])


def _require_vllm(pipeline: Pipeline, stage: str) -> None:
    recipe = pipeline.recipe
    changes = recipe.states.model_changes if stage == "states" else recipe.answer_model_changes
    if (getattr(recipe, stage).engine == "vllm" or changes) and not vllm_installed():
        key = f"{recipe.engine_args(stage)[1]}.{min(changes)}" if changes else f"{stage}.engine: vllm"
        raise UserError(
            f"{recipe.file}: `{key}` needs vLLM, which is not installed. Run `pip install vllm`, "
            "or remove that key to use transformers."
        )


def _require_gpu(pipeline: Pipeline, stage: str) -> None:
    recipe, pin = pipeline.recipe, pipeline.target.pin
    if 12 * pin.num_layers * pin.hidden_size**2 < CPU_PARAMETERS or not recipe.gpus(stage):
        return
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":
        cause = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch has no CUDA"
        raise UserError(
            f"{recipe.file}: no GPU was found ({cause}), and {recipe.target.model} has billions of parameters. "
            "Run where there is one or, to use the CPU however slow, set `cluster: {gpus: 0}`."
        )
