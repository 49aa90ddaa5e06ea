"""The block methods, trained by `run` and served."""

import json

import pytest
import vllm

from hs_assets_tests.support.endpoint import questions

NEEDS_V2 = pytest.mark.skipif(vllm.__version__ < "0.34", reason="only Model Runner V2 serves it: see test_newest.py")


@pytest.fixture(autouse=True)
def boolean_masks(monkeypatch):
    """Triton's interpreter broadcasts a compared scalar as an integer, and then refuses it as a mask."""
    if vllm.__version__ < "0.34":
        return
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def keep_booleans(self, result_type, scalar):
        return splat(self, result_type, TensorHandle(scalar.data, int1) if scalar.data.dtype == bool else scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_splat", keep_booleans)


CASES = {
    "dflash": {"type": "dflash"},
    "dspark": {"type": "dspark", "vocab_size": 384},
    "dflash2": {"type": "dflash2"},
    "dspine": {"type": "dspine"},
    "window": {"type": "dflash2", "sliding_window": 32},
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=() if case == "dflash" else NEEDS_V2) for case in CASES])
def test_vllms_counters_equal_the_prediction(project, cli, case):
    project.data(questions(0, 8))
    shared = {
        "answers": {"regenerate": True, "temperature": 0, "max_tokens": 32, "engine": "torch"},
        "tokens": {"max_length": 128},
        "states": {"engine": "torch"},
        "draft": {"depth": 2, "steps": 4, "anchor_share": 1, **CASES[case]},
    }
    shared["draft"] |= {"epochs": 8, "batch_tokens": 128, "learning_rate": 0.01, "optimizer": "muon", "temperature": 0}
    project.recipe(**shared, evaluation={"serve": False})
    project.recipe("seen", **shared, evaluation={"prompts": "data.jsonl", "max_tokens": 32, "concurrency": []})
    project.run()
    status, output, error = cli("evaluate", "seen.yaml", "--draft", project.status()["drafts"][0]["path"], "--json")
    assert status == 0, error
    found = json.loads(output)
    print(found["served"])
    assert (found["method"], found["served"]) == (CASES[case]["type"], found["predicted"])
    assert 0.02 < found["served"]["per_position"][-1] < 1
