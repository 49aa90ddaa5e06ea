import re

import numpy as np
import pytest
import torch
import transformers

from hs_assets.engines.capture_check import CaptureCheck, Probe, excerpt
from hs_assets.engines.table import load_capture_engine
from hs_assets.recipe.states import StateSettings
from hs_assets.states.capture import capture
from hs_assets.store.specs import StateSpec
from hs_assets.target import reference
from hs_assets.target.pin import Pin, Target
from hs_assets.utils.errors import CheckFailed
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.capture import Altered, tokenized
from hs_assets_tests.support.tiny import SIZES, VOCABULARY, make_model, sums

FAMILIES = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "one plus weight, soft cap": lambda: transformers.Gemma2Config(**SIZES, final_logit_softcapping=2.0),
    "layer norm with bias": lambda: transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=64, n_layer=8, n_head=2, initializer_range=0.15, bos_token_id=0, eos_token_id=2
    ),
    "scaled logits": lambda: transformers.GraniteConfig(**SIZES, logits_scaling=0.25, embedding_multiplier=3.0),
    "hybrid": lambda: transformers.Lfm2Config(**SIZES, full_attn_idxs=[3, 7]),
    "experts": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=4),
}
IDS = np.random.default_rng(0).integers(VOCABULARY, size=50)


class Dump:
    """A row's true states from the whole model, as another tool would have saved them."""

    def __init__(self, folder, config, layers=(1, 3, 4)):
        self.model = make_model(config)
        self.model.save_pretrained(folder)
        self.model.set_attn_implementation("eager")
        self.target = Target(
            str(folder), False, Pin(commit=None, tokenizer="", weights="", num_layers=8, hidden_size=64)
        )
        sizes = {"num_layers": 8, "hidden_size": 64, "layers": list(layers)}
        self.spec = StateSpec(tokens="", weights="", dtype="float32", codec="int8", **sizes)
        self.check = CaptureCheck(self.target, self.spec)
        self.norm = reference.find_decoder(self.model, 8)[2]
        with (
            torch.no_grad(),
            self.norm.register_forward_pre_hook(lambda _, args: setattr(self, "unnormed", args[0][0])),
        ):
            output = self.model(torch.tensor(IDS)[None], output_hidden_states=True)
        self.hidden = [state[0] for state in output.hidden_states]
        top = output.logits[0, -1].log_softmax(0).topk(20)
        self.logprobs = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))

    @torch.no_grad()
    def run(self, shift=0, last=None, ids=IDS, dtype=torch.float32, with_logprobs=True):
        columns = [self.hidden[layer + 1 + shift] for layer in self.spec.layers]
        states = torch.stack([*columns, self.hidden[-1] if last is None else last], 1).to(dtype)
        return self.check([Probe("row-7", ids, excerpt(states), logprobs=self.logprobs if with_logprobs else None)])


@pytest.fixture(scope="module", params=FAMILIES)
def dump(request, tmp_path_factory):
    return Dump(tmp_path_factory.mktemp("target"), FAMILIES[request.param]())


@pytest.mark.parametrize("with_logprobs", [True, False])
def test_true_states_pass_every_part(dump, with_logprobs):
    exact, rounded = dump.run(with_logprobs=with_logprobs), dump.run(with_logprobs=with_logprobs, dtype=torch.bfloat16)
    for part in ("layer", "norm", "logprob"):
        assert exact[f"{part}_error"] < 1e-4
        assert rounded[f"{part}_error"] < rounded[f"{part}_bound"] / 5


@pytest.mark.parametrize(("shift", "found"), [(1, "layer 2"), (-1, "layer 0"), (-2, "the embedding")])
def test_shifted_layers_are_named(dump, shift, found):
    with pytest.raises(CheckFailed, match=rf"'row-7'.*{found}, so the layers are off by {re.escape(f'{shift:+}')}"):
        dump.run(shift=shift)


def test_a_skipped_final_norm_is_named_even_with_no_engine(dump):
    with pytest.raises(CheckFailed, match="final norm was skipped"):
        dump.run(last=dump.unnormed, with_logprobs=False)


def test_zero_states_are_named(dump):
    with pytest.raises(CheckFailed, match="the last state is zero"):
        dump.run(last=torch.zeros(50, 64))


def test_states_of_other_tokens_are_named(dump):
    with pytest.raises(CheckFailed, match="other tokens"):
        dump.run(ids=np.roll(IDS, 1))


def test_a_last_state_from_another_token_is_caught(dump):
    with pytest.raises(CheckFailed, match="log-probabilities rebuilt from the last state differ"):
        dump.run(last=dump.hidden[-1].roll(1, 0))


def test_gemmas_norm_without_its_one_is_caught(tmp_path):
    dump = Dump(tmp_path, transformers.Gemma2Config(**SIZES))
    with pytest.raises(CheckFailed, match="final norm was skipped or applied with the wrong weights"):
        dump.run(last=torch.nn.functional.rms_norm(dump.unnormed, (64,), dump.norm.weight))


def test_only_the_first_layers_are_loaded(tmp_path, monkeypatch):
    def loaded(dump):
        return {name.split(".")[2] for name in dump.check._local._model.state_dict() if ".layers." in name}

    assert loaded(Dump(tmp_path, None)) == {"0", "1", "2"}
    deep = Dump(tmp_path, None, layers=[6])
    assert loaded(deep) == set()
    assert set(deep.run()) == {"tokens", "norm_error", "norm_bound", "logprob_error", "logprob_bound"}
    monkeypatch.setattr(reference, "MAX_PARAMETERS", 40_000)
    large = Dump(tmp_path, None)
    assert loaded(large) == {"0"}
    assert "layer_error" not in large.run()


@pytest.mark.parametrize("codec", ["bf16", "int4"])
def test_every_chunk_records_its_metrics(project, codec):
    pipeline, pairs, _ = tokenized(project, sums(0, 16), states={"codec": codec})
    engine = load_capture_engine(pipeline.target, pipeline.states, StateSettings(engine="torch"), 4096)
    manifests = list(capture(pairs, pipeline.states, lambda: engine, Progress()))
    assert len(manifests) == 2
    for metrics in (manifest.facts["capture_check"] for manifest in manifests):
        assert metrics["tokens"] > 60
        assert max(metrics["layer_error"], metrics["norm_error"]) < 1e-4
        assert 0 < metrics["logprob_error"] < 0.02  # the codec's share


def test_a_failure_stops_its_chunk_and_keeps_the_one_before(project):
    pipeline, pairs, engine = tokenized(project, sums(0, 16))
    engine.batch_tokens, calls = 4096, []

    def unnormed_from_the_second_chunk_on(states):
        states[:, -1] *= 30 if calls else 1
        calls.append(None)
        return states

    faulty = Altered(engine, unnormed_from_the_second_chunk_on, CaptureCheck(pipeline.target, pipeline.states))
    with pytest.raises(CheckFailed, match=r"'sum-8'.*final norm was skipped"):
        list(capture(pairs, pipeline.states, lambda: faulty, Progress()))
    assert [bool(out.committed()) for _, out in pairs] == [True, False]
    assert not pipeline.store.names(pairs[1][1].path)


def test_a_target_saved_with_its_router_logits_on_is_checked_without_layers(tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, output_router_logits=True)
    assert Dump(tmp_path, config, layers=()).run(with_logprobs=False)["logprob_error"] < 1e-4
