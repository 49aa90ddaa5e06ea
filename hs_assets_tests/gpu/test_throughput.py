"""Regeneration in float8 and with replicas, for a real model."""

import os

import pytest

from hs_assets_tests.support.endpoint import answered

MODEL = os.environ.get("HS_ASSETS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")  # or a folder that holds it
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin", "Spain": "Madrid"}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("keys", "message"), [({"float8": True}, "Answering in float8"), ({"replicas": 2}, "2 replicas")]
)
def test_each_prompt_gets_a_right_answer(project, keys, message):
    project.data({"id": country, "prompt": f"What is the capital of {country}?"} for country in CAPITALS)
    answers = {"regenerate": True, "temperature": 0, "max_tokens": 24, "concurrency": 8, **keys}
    project.recipe(target={"model": MODEL, "dtype": "auto"}, answers=answers, tokens={"max_length": 256})
    assert message in project.cli("run", "demo.yaml", "--until", "answers").stderr
    found = answered(project)
    assert all(capital in found[country][1]["content"] for country, capital in CAPITALS.items()), found
