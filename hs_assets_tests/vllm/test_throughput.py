"""The faster ways to regenerate. A CPU has no float8, so other changes to the model stand in for it."""

import pytest

from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.table import open_generation_engine
from hs_assets.engines.vllm import float8
from hs_assets.utils.progress import Progress


class Messages(Progress):
    text = ""

    def say(self, message):
        self.text += message


def answers(project, **keys):
    """Return the tokens of some seeded answers, and what was logged."""
    project.recipe(answers={"regenerate": True, **keys}, tokens={"max_length": 128})
    pipeline, messages = project.pipeline(), Messages()
    requests = [GenerationRequest([0, 40, 41 + seed], 6, [], temperature=0.7, seed=seed) for seed in range(8)]
    with open_generation_engine(pipeline.recipe, pipeline.target, 128, len(requests), messages) as engine:
        return {key: reply.token_ids for key, reply in generate(engine, requests, 4)}, messages.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "Answering in float8, which moves 0.0%"),
        ({"hf_overrides": {"rms_norm_eps": 10.0}}, "own precision, because float8 moves"),
        (float8.FLOAT8_ARGUMENTS, "own precision, because vLLM cannot run it in float8"),
        ({"max_num_seqs": "many"}, "own precision, because vLLM cannot run it in float8"),
    ],
)
def test_a_target_that_float8_changes_too_much_answers_in_its_own_precision(project, monkeypatch, change, message):
    monkeypatch.setattr(float8, "FLOAT8_ARGUMENTS", change)
    monkeypatch.setattr(float8, "MAX_DISTANCE", 0.01)  # a random model's distributions are all nearly flat
    found, logged = answers(project, float8=True)
    assert message in logged
    assert found == answers(project)[0]


def test_replicas_give_the_answers_of_one_engine(project):
    found, logged = answers(project, replicas=2)
    assert "with 2 replicas" in logged
    assert found == answers(project)[0]
