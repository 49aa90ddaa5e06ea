"""Training with no stored states, fed by vLLM."""

from hs_assets_tests.support.online import stop_and_resume_with_an_engine_apart
from hs_assets_tests.support.training import assert_same


def test_the_draft_is_the_one_from_stored_states_with_vllm_apart_and_in_the_trainers_process(project, monkeypatch):
    assert_same(*stop_and_resume_with_an_engine_apart(project, monkeypatch, engine="vllm"))
