"""Refuses an MTP recipe that vLLM would serve incorrectly, before any states are captured."""

from importlib.metadata import version

from hs_assets.drafts.mtp.layouts import USE_EAGLE3, HeadPlan, plan_for
from hs_assets.engines.vllm.installation import vllm_installed
from hs_assets.recipe import Recipe
from hs_assets.target.pin import Target
from hs_assets.target.weights import Weights
from hs_assets.utils.errors import UserError

FIXED_IN_VLLM = (0, 36)


def check_recipe(recipe: Recipe, target: Target) -> None:
    """Raise `UserError` if the recipe's heads cannot be trained for this target, or served by the installed vLLM."""
    files = Weights(target)
    try:
        plan = plan_for(files.config(), files.names, recipe.draft)
    except UserError as error:
        raise UserError(f"{recipe.file}: {error}") from None
    engine_args, _ = recipe.engine_args("evaluation")
    if "rope" in str(engine_args.get("hf_overrides")):
        raise UserError(
            f"{recipe.file}: hf_overrides would serve an MTP head with a different RoPE than it is trained with. "
            f"{USE_EAGLE3}"
        )
    bug = _bug_in_older_vllm(plan, recipe.draft.steps)
    if bug and recipe.evaluation.serve is not False and _has_older_vllm():
        raise UserError(
            f"{recipe.file}: vLLM {version('vllm')} {bug}. Install 0.36 or later, or set "
            "evaluation.serve: false and serve the draft with that release."
        )


def _bug_in_older_vllm(plan: HeadPlan, steps: int) -> str | None:
    """Return what vLLM before `FIXED_IN_VLLM` does wrong with these heads, if anything."""
    if steps == 1:
        return None
    if plan.heads > 1:
        return "may use the first MTP head for every step"
    if plan.config["model_type"] == "glm4_moe":
        return "feeds a GLM head its own output before the norm"
    return None


def _has_older_vllm() -> bool:
    return vllm_installed() and tuple(map(int, version("vllm").split(".")[:2])) < FIXED_IN_VLLM
