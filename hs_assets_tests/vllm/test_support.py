"""What vLLM says that it can do with a target, and what we make of that."""

import pytest
import transformers
import vllm
from transformers.models.llama.modeling_llama import LlamaModel
from vllm.model_executor.models import registry
from vllm.model_executor.models.interfaces import supports_eagle3

from hs_assets.engines.capture import CaptureRequest, capture_batch
from hs_assets.engines.capture_check import Probe, excerpt
from hs_assets.engines.table import load_capture_engine
from hs_assets.engines.vllm import support
from hs_assets.engines.vllm.arguments import model_config
from hs_assets.engines.vllm.memory import DRAFT_LAYERS, footprint_of
from hs_assets.recipe.states import StateSettings
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.targets import pinned, spec_of
from hs_assets_tests.support.tiny import SIZES, save_target, sums
from hs_assets_tests.support.torch_engine import samples


class Listener(Progress):
    def __init__(self):
        self.said = []

    def say(self, message):
        self.said.append(message)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("gemma"), transformers.Gemma3TextConfig(**SIZES))


def test_a_class_that_vllm_has_not_cached_is_inspected_without_another_process(gemma, monkeypatch, tmp_path):
    # vLLM does not read its variables again while an earlier test's engine is alive.
    monkeypatch.setitem(vars(vllm.envs), "VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(registry, "subprocess", None)
    registry._try_inspect_model_cls.cache_clear()
    assert model_config(pinned(gemma), "float32", {}, "the test").architecture == "Gemma3ForCausalLM"
    assert list(tmp_path.glob("modelinfos/*Gemma3ForCausalLM*"))  # where workers in other processes find it


def test_auto_takes_torch_where_vllm_gives_no_states_and_says_why(gemma):
    target, progress = pinned(gemma), Listener()
    with pytest.raises(UserError, match=r"hidden states of a Gemma3ForCausalLM\. Set states\.engine: auto"):
        load_capture_engine(target, spec_of(target, [1]), StateSettings(engine="vllm"), 512)
    engine = load_capture_engine(target, spec_of(target, [1]), StateSettings(), 512, progress)
    assert capture_batch(engine, samples(5)).shape == (5, 2, 64)
    assert engine.name == "torch"
    assert "torch engine" in progress.said[0] and "Gemma3ForCausalLM" in progress.said[0]


def test_a_draft_that_vllm_could_not_serve_is_refused_before_any_work(project, gemma):
    project.data(sums(0, 8))
    project.recipe(target={"model": str(gemma)}, answers={"regenerate": True})
    with pytest.raises(UserError, match=f"vLLM {vllm.__version__} cannot give out .* could not serve a draft"):
        project.run()
    assert project.count("conversations") == 0


def test_the_list_for_machines_without_vllm_is_that_of_its_release():
    if not vllm.__version__.startswith(support.LISTED_RELEASE):
        pytest.skip(f"the list is that of vLLM {support.LISTED_RELEASE}")
    lacking = set()
    for architecture in registry._TEXT_GENERATION_MODELS:
        model_class = registry._try_load_model_cls(architecture, vllm.ModelRegistry.models[architecture])
        if model_class and not supports_eagle3(model_class):  # a few need a GPU, or libraries for images, to load
            lacking.add(architecture)
    assert lacking == support.WITHOUT_INTERFACE


def test_the_footprint_is_read_from_vllms_config(target, gemma):
    plain, windowed = (
        footprint_of(model_config(pinned(folder), "float32", {}, "key"), 1000, 64) for folder in (target, gemma)
    )
    assert (plain.plain, windowed.plain) == (True, False)
    assert (plain.weight_bytes, plain.token_bytes) == (2000, 2 * 32 * 4 * (8 + DRAFT_LAYERS))


def test_the_capture_check_works_while_vllm_has_replaced_the_code_of_the_targets_class(target, monkeypatch):
    target, [sample] = pinned(target), samples(40)
    engine = load_capture_engine(target, spec_of(target, [1]), StateSettings(), 512)
    [result] = engine.stream([CaptureRequest([sample], probed=[0])], 0)
    monkeypatch.setattr(LlamaModel, "forward", None)  # compiled vLLM swaps it during every step
    metrics = engine.check([Probe("", sample, excerpt(result.states), None, result.logprobs[0])])
    engine.close()
    assert max(metrics["layer_error"], metrics["logprob_error"]) < 1e-3 and "norm_error" in metrics
