"""Finds out whether vLLM can run a target, and whether it can give out the target's hidden states.

Capture needs those states, and so does serving any draft but MTP. Importing this loads neither vLLM nor torch.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hs_assets.engines.vllm.arguments import CannotStart, model_config
from hs_assets.engines.vllm.installation import import_vllm, vllm_usable
from hs_assets.target.pin import Target

# This class of vLLM declares the EAGLE3 interface, but returns no states.
BROKEN_INTERFACE = "MiMoForCausalLM"
# For a machine with no vLLM to ask: the classes of this release that lack the interface. A test compares the list.
LISTED_RELEASE = "0.36"
WITHOUT_INTERFACE = frozenset(
    """
    AliceAIForCausalLM BailingMoeForCausalLM BailingMoeV2ForCausalLM BailingMoeV2_5ForCausalLM BailingMoeV3ForCausalLM
    BloomForCausalLM ChatGLMForConditionalGeneration ChatGLMModel Cohere2ForCausalLM CohereForCausalLM DeciLMForCausalLM
    DomynEdgeForCausalLM DoryForCausalLM Ernie4_5_MoeForCausalLM Exaone4ForCausalLM ExaoneMoEForCausalLM
    ExaoneMoeForCausalLM FalconForCausalLM FalconH1ForCausalLM FlintForCausalLM GPT2LMHeadModel Gemma2ForCausalLM
    Gemma3ForCausalLM Gemma3nForCausalLM Glm4ForCausalLM Glm4MoeForCausalLM Glm4MoeLiteForCausalLM
    GraniteMoeHybridForCausalLM HYV3ForCausalLM HYV4FlashForCausalLM HYV4ForCausalLM HrmTextForCausalLM
    HyperCLOVAXForCausalLM IQuestLoopCoderForCausalLM InklingForCausalLM InklingForConditionalGeneration
    InternLM2ForCausalLM Lfm2ForCausalLM Lfm2MoeForCausalLM LongcatFlashForCausalLM LongcatFlashNgramForCausalLM
    Mamba2ForCausalLM MixtralForCausalLM NemotronForCausalLM NemotronLabsDiffusionForCausalLM NemotronLabsDiffusionModel
    OPTForCausalLM OlmoHybridForCausalLM OrionForCausalLM PanguEmbeddedForCausalLM PanguProMoEV2ForCausalLM
    PanguUltraMoEForCausalLM PhiMoEForCausalLM Rnj1ForCausalLM SolarForCausalLM Step3TextForCausalLM Step3p5ForCausalLM
    Zamba2ForCausalLM ZayaForCausalLM
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Support:
    """What vLLM can do with a target. Each field is a clause that says why it cannot, or None if it can."""

    cannot_run: str | None = None
    cannot_give_states: str | None = None


def ask_vllm(target: Target, dtype: str, engine_args: Mapping[str, Any], key: str) -> Support:
    """Return what this machine's vLLM says of the target. It loads no weights."""
    if not vllm_usable():
        reason = "no vLLM is installed for this machine's device"
        return Support(reason, reason)
    from vllm.model_executor.models.interfaces import supports_eagle3

    release = import_vllm().__version__
    try:
        config = model_config(target, dtype, engine_args, key)
    except CannotStart as error:
        reason = f"vLLM {release} cannot load the target ({error.reason})"
        return Support(reason, reason)
    model_class, _ = config.registry.resolve_model_cls(config.architectures, config)
    if not supports_eagle3(model_class) or model_class.__name__ == BROKEN_INTERFACE:
        return _without_states(release, config.architectures[0])
    return Support()


def expected_support(target: Target, dtype: str, engine_args: Mapping[str, Any], key: str) -> Support:
    """Return what the vLLM that will serve the target can do: this machine's, or else the listed release."""
    if vllm_usable():
        return ask_vllm(target, dtype, engine_args, key)
    return listed_support(target, engine_args)


def listed_support(target: Target, engine_args: Mapping[str, Any]) -> Support:
    """Return what the listed release can do, by the target's architecture alone. It does not import vLLM."""
    file = target.file("config.json")
    if not file or engine_args.get("model_impl") == "transformers":  # that back end has the interface for any family
        return Support()
    for architecture in json.loads(file.read_bytes()).get("architectures") or ():
        if architecture in WITHOUT_INTERFACE or architecture == BROKEN_INTERFACE:
            return _without_states(LISTED_RELEASE, architecture)
    return Support()


def _without_states(release: str, architecture: str) -> Support:
    return Support(cannot_give_states=f"vLLM {release} cannot give out the hidden states of a {architecture}")
