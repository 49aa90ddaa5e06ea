from hs_assets.engines.vllm.installation import vllm_installed
from hs_assets.engines.vllm.support import expected_support
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.utils.errors import UserError

CPU_PARAMETERS = 2e9  # a larger target is run on a CPU only where the recipe says so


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


def require_engine(pipeline: Pipeline, stage: str) -> None:
    """Refuse a machine on which the stage cannot run the target."""
    if stage == "states" or (stage == "answers" and not pipeline.recipe.answers.url):
        _require_vllm(pipeline, stage)
        _require_gpu(pipeline, stage)


def require_servable(pipeline: Pipeline) -> None:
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
