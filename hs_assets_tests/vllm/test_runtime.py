import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch._dynamo.convert_frame import _bytecode_hooks
from transformers import AutoModelForCausalLM
from vllm import SamplingParams

from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.vllm.generate import VllmGenerationEngine
from hs_assets.engines.vllm.process_state import THREAD_VARIABLES
from hs_assets.engines.vllm.runtime import running_vllm, stop_vllm
from hs_assets.target.pin import pin_target
from hs_assets.utils.errors import UserError

KEY = "states.engine_args"


@pytest.fixture
def pinned(project, store):
    project.recipe()
    return pin_target(project.pipeline().recipe, store)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor-parallel-size": 2}, "Did you mean 'tensor_parallel_size'"),
        ({"dtype": "float16"}, "Set target.dtype instead"),
        ({"trust_remote_code": True}, "Set target.trust_remote_code instead"),
        ({"seed": 2}, "which this stage sets itself"),
        ({"max_num_seqs": "many"}, "could not start.*states.engine_args"),
    ],
)
def test_bad_arguments_are_named(pinned, arguments, message):
    with pytest.raises(UserError, match=message), running_vllm(pinned, "float32", 64, arguments, KEY, seed=1):
        pass


def test_a_finalizer_may_stop_an_engine_that_is_being_stopped(pinned):
    with running_vllm(pinned, "float32", 64, {}, KEY) as llm:
        core = llm.llm_engine.engine_core
        shutdown = core.shutdown
        calls = []

        def shutdown_while_garbage_is_collected():
            calls.append(stop_vllm(llm))
            shutdown()

        core.shutdown = shutdown_while_garbage_is_collected
    assert len(calls) == 1
    assert not torch.distributed.is_initialized()


def test_it_starts_after_a_failed_start_and_leaves_nothing_behind(pinned, capfd):
    with (
        pytest.raises(UserError, match=r"could not start.*cache"),
        running_vllm(pinned, "float32", 1024, {"kv_cache_memory_bytes": 1 << 20}, KEY),
    ):
        pass
    prompt = [0, 40, 41, 42]
    # Traced as on a GPU, which leaves hooks that hold the weights. No kernels are built.
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager"}}
    with running_vllm(pinned, "float32", 64, compiled, KEY) as llm:
        assert _bytecode_hooks
        greedy = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
        (weights,) = llm.apply_model(lambda model: [weakref.ref(weight) for weight in model.parameters()])
    model = AutoModelForCausalLM.from_pretrained(pinned.model)
    answer = list(output.outputs[0].token_ids)
    assert model(torch.tensor([prompt + answer])).logits[0, 3:-1].argmax(-1).tolist() == answer
    assert not any(weight() is not None for weight in weights)
    assert not torch.distributed.is_initialized()
    assert "GLOO_SOCKET_IFNAME" not in os.environ
    assert capfd.readouterr().out == ""


def test_the_stages_after_it_get_their_threads_and_compile_cache_back(pinned, monkeypatch, request, tmp_path):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "ours"))
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    compiling, config.compile_threads = config.compile_threads, 3  # monkeypatch would delete the key as it ends
    request.addfinalizer(lambda: setattr(config, "compile_threads", compiling))
    set_threads, before = torch.set_num_threads, torch.get_num_threads()
    request.addfinalizer(lambda: set_threads(before))
    set_threads(2)
    with running_vllm(pinned, "float32", 64, {}, KEY):
        set_threads(1)  # as its worker does on a GPU
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "vllm")  # as it does when it compiles
        assert config.compile_threads == 1
    assert (torch.get_num_threads(), config.compile_threads, torch.set_num_threads) == (2, 3, set_threads)
    assert not set(THREAD_VARIABLES) & set(os.environ)
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "ours")


def test_to_ask_whether_it_is_usable_takes_no_threads():
    script = (
        "import os; from hs_assets.engines.vllm.installation import vllm_usable; assert vllm_usable(); "
        "from hs_assets.engines.vllm.process_state import COMPILE_THREADS; "
        "from torch._inductor import config; print(config.compile_threads, os.environ[COMPILE_THREADS])"
    )
    variables = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "3"}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True) == "3 3\n"


def test_seeded_requests_may_hold_more_tokens_than_one_step(pinned):
    requests = [GenerationRequest(list(range(3, 303)), 2, [], temperature=0.7, seed=seed) for seed in range(20)]
    with running_vllm(pinned, "float32", 512, {"enable_prefix_caching": False}, KEY) as llm:
        assert len(list(generate(VllmGenerationEngine(llm), requests, 20))) == 20
