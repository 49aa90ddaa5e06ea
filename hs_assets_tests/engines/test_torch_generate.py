"""Answers written in a padded batch, against plain passes over each row with no cache."""

from dataclasses import replace

import pytest
import torch

from hs_assets.engines.generation import GenerationRequest, Reply, generate
from hs_assets.engines.torch.generate import TorchGenerationEngine
from hs_assets_tests.support.families import make_family, pinned
from hs_assets_tests.support.torch_engine import samples


@torch.no_grad()
def greedy(model, request):
    ids = list(request.prompt_ids)
    for _ in range(request.max_tokens):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(request.prompt_ids) :]


@pytest.mark.parametrize("family", ["gemma2", "phi3", "llama4_text", "mixtral"])
def test_an_answer_is_the_models_own_whatever_its_batch(family, tmp_path, store):
    model = make_family(family)
    model.save_pretrained(tmp_path / "model")
    engine = TorchGenerationEngine(pinned(tmp_path / "model", store), "float32")

    def answers(requests, concurrency):
        return [reply for _, reply in generate(engine, requests, concurrency)]

    # Phi-3 and Llama 4 change at about 32 tokens: one row stays short of that, one passes it, one starts beyond it.
    requests = [GenerationRequest(ids.tolist(), 8, [512]) for ids in samples(5, 28, 40)]
    expected = [greedy(model, request) for request in requests]
    assert answers(requests, 3) == [Reply(True, ids) for ids in expected]

    stop = expected[1][6]
    stopped = answers([replace(request, stop_ids=[stop]) for request in requests], 3)
    assert stopped[1] == Reply(False, expected[1][: expected[1].index(stop) + 1])

    drawn = [replace(request, temperature=1.0, seed=seed) for seed, request in enumerate(requests)]
    assert answers(drawn, 3) == answers(drawn, 1)
