"""Faults that users have reported of other trainers, and that no test beside the code rules out."""

import numpy as np
import pytest
import torch

from hs_assets.engines import openai
from hs_assets.states.capture import capture
from hs_assets.training.optimizer import Optimizer
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support import chat_server, families, tiny
from hs_assets_tests.support.capture import Altered, tokenized
from hs_assets_tests.support.drafts import CPU, make_batch, make_draft
from hs_assets_tests.support.endpoint import answered, questions
from hs_assets_tests.support.family_check import assert_family_works
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.torch_engine import samples


def test_a_row_that_the_template_refuses_is_counted_and_keeping_none_is_an_error(project):
    strict = "{% if '3 plus' in messages[0].content %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    (project.folder / "strict.jinja").write_text(strict + tiny.TEMPLATE)
    project.data(sums(0, 4))
    project.recipe(target={"chat_template": "strict.jinja"})
    project.tokenize()
    rows = project.status()["rows"]
    assert (rows["read"], rows["kept"], rows["dropped"]) == (4, 3, {"template error": 1})
    project.recipe(tokens={"max_length": 8})
    with pytest.raises(UserError, match=r"no usable row.*prompt over tokens\.max_length: 4"):
        project.run(until="tokens")


def test_answers_that_were_interrupted_are_not_asked_for_again_after_the_rows_are_reordered(project, monkeypatch):
    monkeypatch.setattr(openai, "FIRST_PAUSE", 0.002)
    asked, limit = [], [11]

    def respond(body, headers):
        if len(asked) < limit[0]:
            asked.append(body["messages"][-1]["content"])
            return chat_server.echo(body)

    project.data(questions(0, 20))
    with chat_server.chat(project, respond) as url:
        chat_server.recipe(project, url, wait_seconds=0.3, concurrency=1)
        with pytest.raises(UserError, match="Gave up"):
            project.tokenize()
        project.data(questions(0, 20)[::-1])
        limit[0] = 99
        project.tokenize()
    assert len(asked) == len(set(asked)) == len(answered(project)) == 20


@pytest.mark.parametrize(
    ("family", "more"),
    [("qwen3_5_text", {}), ("qwen3_5_moe_text", {"num_experts": 4, "shared_expert_intermediate_size": 32})],
)
def test_norms_that_add_one_to_their_weight_give_the_targets_distribution(family, more, tmp_path, store, monkeypatch):
    settings = families.SMALL | families.LINEAR | (families.EXPERTS | more if more else {})
    monkeypatch.setitem(families.FAMILIES, family, (settings, False))
    assert_family_works(family, tmp_path, store)


def test_a_batch_gives_each_sample_its_own_states_in_any_order_and_on_any_call(project):
    engine, batch = tokenized(project, sums(0, 1))[2], samples(30, 2, 17, 44)
    batch.append(np.r_[batch[0][:20], batch[2]])
    alone = [engine([ids]) for ids in batch]
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(len(batch))
        expected = torch.cat([alone[number] for number in order])
        torch.testing.assert_close(engine([batch[number] for number in order]), expected, rtol=1e-3, atol=1e-3)


def test_states_that_lack_a_layer_are_refused_and_a_resumed_capture_equals_an_unbroken_one(project):
    pipeline, pairs, engine = tokenized(project, sums(0, 24))
    unbroken = [manifest.files for manifest in capture(pairs, pipeline.states, lambda: engine, Progress())]
    pipeline.store.delete("states")
    calls = iter(range(99))
    failing = Altered(engine, lambda states: states[:, :-1] if next(calls) == 4 else states)
    with pytest.raises(UserError, match="states of shape"):
        list(capture(pairs, pipeline.states, lambda: failing, Progress()))
    assert project.count("states") == 1
    resumed = list(capture(pairs, pipeline.states, lambda: engine, Progress()))
    assert [manifest.files for manifest in resumed] == unbroken  # their checksums, the index's among them
    assert {tuple(manifest.facts["spec"]["layers"]) for manifest in resumed} == {(1, 3, 4)}


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark"])
def test_every_trainable_tensor_moves_at_a_rate_that_bfloat16_would_round_away(kind):
    (draft, _), batch = make_draft(type=kind), make_batch()
    before = {name: tensor.detach().clone() for name, tensor in draft.named_parameters()}
    optimizer = Optimizer(draft, CPU, torch.bfloat16)
    for step in range(3):
        draft.loss(type(batch)(**vars(batch) | {"states": batch.states.bfloat16()}), step).backward()
        optimizer.step(step, 1e-5)
    optimizer.finish()
    moves = {name: (tensor - before[name]).abs().max().item() for name, tensor in draft.named_parameters()}
    assert {name: move for name, move in moves.items() if not 1e-6 < move < 1e-4} == {}
