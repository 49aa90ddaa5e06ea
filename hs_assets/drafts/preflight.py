from importlib.metadata import version

from hs_assets.drafts.mtp.layouts import INSTEAD, NEWER_VLLM, plan_for
from hs_assets.engines.vllm.installation import vllm_installed
from hs_assets.recipe import Recipe
from hs_assets.target.pin import Target
from hs_assets.utils.errors import UserError


def check_method(recipe: Recipe, target: Target) -> None:
    """For the start of a run, before any states are captured."""
    if recipe.draft.type != "mtp":
        return
    from hs_assets.target.weights import Weights

    files = Weights(target)
    try:
        plan = plan_for(files.config(), files.names, recipe.draft)
    except UserError as error:
        raise UserError(f"{recipe.file}: {error}") from None
    if "rope" in str(recipe.engine_args("evaluation")[0].get("hf_overrides")):
        raise UserError(f"{recipe.file}: hf_overrides would give an MTP head another RoPE than it learns. {INSTEAD}")
    fault = "feeds a GLM head its own output before the norm" if plan.config["model_type"] == "glm4_moe" else None
    fault = "may use the first MTP head for every step" if plan.heads > 1 else fault
    serves = recipe.evaluation.serve is not False and vllm_installed()
    if fault and recipe.draft.steps > 1 and serves and tuple(map(int, version("vllm").split(".")[:2])) < NEWER_VLLM:
        raise UserError(
            f"{recipe.file}: vLLM {version('vllm')} {fault}. Install 0.36 or later, or set "
            "evaluation.serve: false and serve the draft with that release."
        )
