"""What stages need of the recipe and of the machine. Each function raises `UserError` if its need is not met."""

from hs_assets.engines.vllm.support import expected_support
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe.engines import expected_engine, serving_engine
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets.utils.errors import UserError

CPU_PARAMETERS = 2e9  # a larger target is run on a CPU only where the recipe says so


def require_tokenizer(pipeline: Pipeline) -> None:
    """Refuse a tokenizer or a chat template that cannot be loaded."""
    ChatTokenizer.load(pipeline.target, pipeline.tokens)


def require_engine(pipeline: Pipeline, section: str) -> None:
    """Refuse a machine that cannot run the target as the recipe's section `answers` or `states` asks."""
    recipe = pipeline.recipe
    if section == "states":
        _require_installed(pipeline, section, recipe.states.engine, list(recipe.states.model_changes))
    elif recipe.answers.url:
        return
    else:
        _require_installed(pipeline, section, recipe.answers.engine, list(recipe.answer_model_changes))
    _require_gpu(pipeline, section)


def require_vllm_to_serve(pipeline: Pipeline) -> None:
    """Refuse a machine without vLLM if the recipe insists on evaluating in it."""
    recipe = pipeline.recipe
    engine = serving_engine()
    if recipe.evaluation.serve and not engine.installed:
        raise UserError(f"{recipe.file}: evaluation.serve is true, but {engine.title} is not installed. Install it.")


def require_servable(pipeline: Pipeline) -> None:
    """Refuse a target and method that vLLM cannot serve, unless the recipe says that it will not serve there."""
    recipe = pipeline.recipe
    if recipe.evaluation.serve is False:
        return
    support = expected_support(pipeline.target, recipe.target.dtype, *recipe.engine_args("evaluation"))
    reason = support.cannot_give_states if recipe.draft.method.reads_aux_states else support.cannot_run
    if reason:
        raise UserError(
            f"{recipe.file}: {reason}, so it could not serve a draft of type {recipe.draft.type} for "
            f"{recipe.target.model}. If another server will, set `evaluation: {{serve: false}}`. "
            "docs/targets.md lists other ways out."
        )


def _require_installed(pipeline: Pipeline, section: str, choice: str, model_changes: list[str]) -> None:
    """Refuse a machine without the engine that the section names, or that its changes to the model need."""
    engine = expected_engine(choice, bool(model_changes))
    if engine.installed:
        return
    recipe = pipeline.recipe
    _, arguments_key = recipe.engine_args(section)
    key = f"{arguments_key}.{min(model_changes)}" if model_changes else f"{section}.engine: {choice}"
    raise UserError(
        f"{recipe.file}: `{key}` needs {engine.title}, which is not installed. Run `pip install {engine.package}`, "
        "or remove that key to use transformers."
    )


def _require_gpu(pipeline: Pipeline, section: str) -> None:
    """Refuse to run a large target on a CPU, unless the recipe asks for no GPU."""
    recipe = pipeline.recipe
    pin = pipeline.target.pin
    parameters = 12 * pin.num_layers * pin.hidden_size**2  # the usual estimate for a transformer
    if parameters < CPU_PARAMETERS or not recipe.gpus(section):
        return
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":
        cause = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch has no CUDA"
        raise UserError(
            f"{recipe.file}: no GPU was found ({cause}), and {recipe.target.model} has billions of parameters. "
            "Run where there is one or, to use the CPU however slow, set `cluster: {gpus: 0}`."
        )
