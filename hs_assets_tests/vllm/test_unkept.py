"""Training with no stored states, fed by vLLM."""

from hs_assets_tests.training.helpers import assert_same
from hs_assets_tests.training.test_live import stop_and_resume_with_an_engine_apart


def test_the_draft_is_the_one_from_stored_states_with_vllm_apart_and_in_the_trainers_process(project, monkeypatch):
    assert_same(*stop_and_resume_with_an_engine_apart(project, monkeypatch, engine="vllm"))
