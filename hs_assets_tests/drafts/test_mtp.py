import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hs_assets.drafts.checkpoint_io import from_export
from hs_assets.drafts.layers.rollout import STEP_DECAY, find_rollouts
from hs_assets.drafts.mtp import layer as mtp_layer
from hs_assets.drafts.mtp.layouts import DEEPSEEK_PLAIN, MIMO, plan_for, plan_heads
from hs_assets.recipe.draft import DraftSettings
from hs_assets.store.store import Store
from hs_assets.target.weights import read_parts
from hs_assets.training.model_init import init_draft
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.drafts import CPU, make_batch
from hs_assets_tests.support.families import pinned
from hs_assets_tests.support.mtp_drafts import make_draft
from hs_assets_tests.support.mtp_heads import TARGETS, ServedMtp, save_with_head
from hs_assets_tests.support.tiny import SIZES, VOCABULARY, sums

CASES = [*((name, None) for name in TARGETS), ("llama", 3), ("deepseek_v3", 3), ("qwen3_5", 3)]
MASKS = ["0011111", "011100111", "000"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: save_with_head(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def targets(folders, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    return cache(lambda name: read_parts(pinned(folders(name), store)))


@torch.no_grad()
def outputs_of(draft, batch):
    rollouts = find_rollouts(batch, draft.steps, CPU)
    return rollouts, torch.stack(draft.unroll(batch, rollouts), 1)


@pytest.mark.parametrize(("name", "heads"), CASES)
def test_logits_loss_and_gradients_equal_those_of_drafting_token_by_token(targets, name, heads):
    target, batch = targets(name), make_batch(MASKS)
    draft = make_draft(target, heads)
    tensors = {key: tensor.clone().requires_grad_() for key, tensor in draft.export().items()}
    server, (rollouts, outputs) = ServedMtp(draft.config, tensors, target), outputs_of(draft, batch)
    last = batch.states[:, -1]
    given = last / target.files.read("model.norm.weight") if name == "mimo" else last
    decay, losses = STEP_DECAY ** np.arange(3), []
    for rollout in np.flatnonzero(rollouts.valid[:, 0]):
        row = rollouts.host_rows[rollout]
        place = int(rollouts.positions[row])
        drafted = server.draft(
            given[row - place :], batch.input_ids[row - place :], place, rollouts.valid[rollout].sum()
        )
        for step, logits in enumerate(drafted):
            torch.testing.assert_close(target.head(outputs[rollout, step]), logits, rtol=1e-3, atol=1e-4)
            teacher = target.head(last[row + 1 + step]).softmax(-1)
            losses.append(-decay[step] / decay.sum() * (teacher * logits.log_softmax(-1)).sum())
    assert len(losses) == rollouts.valid.sum() > 0

    loss = draft.loss(batch, 0)
    torch.testing.assert_close(loss, sum(losses))
    loss.backward()
    sum(losses).backward()
    for parameter in draft.parameters():
        parameter.data = parameter.grad
    for key, gradient in draft.export().items():
        if "correction_bias" not in key:
            torch.testing.assert_close(gradient, tensors[key].grad, rtol=1e-3, atol=1e-3, msg=key)


@pytest.mark.parametrize(("name", "heads"), [("llama", None), ("llama", 3), ("deepseek_v3", None), ("qwen3_next", 3)])
def test_a_step_sees_only_its_own_conversation_up_to_its_state_and_its_token(targets, name, heads):
    draft, batch = make_draft(targets(name), heads), make_batch(MASKS)
    rollouts, before = outputs_of(draft, batch)
    sample, rows = np.arange(len(MASKS)).repeat(batch.lengths), rollouts.host_rows[:, None]
    for place in range(len(sample)):
        ids, states = batch.input_ids.copy(), batch.states.clone()
        ids[place], states[place] = (ids[place] + 1) % VOCABULARY, states[place].flip(-1)
        for changed, reach in ((replace(batch, states=states), 0), (replace(batch, input_ids=ids), 1 + np.arange(3))):
            moved = ((outputs_of(draft, changed)[1] - before).abs().amax(-1) > 1e-4).numpy() & rollouts.valid
            assert not (moved & ~((sample[rows] == sample[place]) & (place <= rows + reach))).any()
            newest = (place == rows + reach) & rollouts.valid & (rollouts.positions[rows] > 0).numpy()
            assert moved[newest].all()


@pytest.mark.parametrize("heads", [None, 3])
def test_supervised_positions_by_hand(targets, heads):
    """In 0011110, the target generates token 2. Rows 1 to 3 draft tokens 3 to 5, which states 2 to 4 teach."""
    draft, batch = make_draft(targets("llama"), heads), make_batch(["0011110"])
    rollouts, outputs = outputs_of(draft, batch)
    head, weights, expected = targets("llama").head, np.array([1, 0.8, 0.64]) / 2.44, 0
    for row, step, teacher in [(1, 0, 2), (1, 1, 3), (1, 2, 4), (2, 0, 3), (2, 1, 4), (3, 0, 4)]:
        logits = head(outputs[list(rollouts.host_rows).index(row), step])
        expected -= weights[step] * (head(batch.states[teacher, -1]).softmax(-1) * logits.log_softmax(-1)).sum()
    torch.testing.assert_close(draft.loss(batch, 0), expected)


@pytest.mark.parametrize(("name", "heads"), CASES)
def test_an_export_loads_as_the_same_draft(targets, name, heads):
    draft, batch = make_draft(targets(name), heads), make_batch()
    loaded = from_export(json.loads(json.dumps(draft.config)), draft.export(), targets(name), "it", None)
    assert (loaded.method, loaded.max_steps, loaded.config) == ("mtp", heads, draft.config)
    assert torch.equal(outputs_of(loaded, batch)[1], outputs_of(draft, batch)[1])


@pytest.mark.parametrize("name", [name for name, (_, _, shipped, _) in TARGETS.items() if shipped])
def test_fine_tuning_starts_from_the_shipped_head_and_exports_nothing_else(folders, targets, name):
    draft = make_draft(targets(name), disturbed=False)
    shipped = load_file(folders(name) / "model.safetensors")
    shipped = {key: tensor for key, tensor in shipped.items() if "mtp" in key or "layers.4." in key}
    shipped |= {key: tensor - tensor.min() for key, tensor in shipped.items() if "correction_bias" in key}
    torch.testing.assert_close(draft.export(), shipped, rtol=0, atol=0)
    assert draft.target_overrides is None and draft.is_shipped


def test_experts_may_be_shipped_as_stacks(tmp_path, store, targets):
    draft = make_draft(targets("qwen3_5_moe"))
    file = save_with_head(tmp_path / "target", "qwen3_5_moe") / "model.safetensors"
    stacks = {f"mtp.layers.0.{name}": t.data for name, t in draft.blocks[0].named_parameters() if ".experts." in name}
    save_file({k: t for k, t in load_file(file).items() if "mtp.layers.0.mlp.experts" not in k} | stacks, file)
    found = make_draft(read_parts(pinned(file.parent, store)), disturbed=False)
    torch.testing.assert_close(found.blocks[0].mlp.experts.state_dict(), draft.blocks[0].mlp.experts.state_dict())


def test_experts_that_are_too_many_to_train_stay_as_they_were_shipped(folders, targets, monkeypatch):
    monkeypatch.setattr(mtp_layer, "MAX_TRAINED_EXPERT_WEIGHTS", 0)
    draft = make_draft(targets("glm4_moe")).float()
    draft.loss(make_batch(), 0).backward()
    assert all(p.grad.any() and ".experts." not in name for name, p in draft.named_parameters())
    key = "model.layers.4.mlp.experts.2.up_proj.weight"
    assert torch.equal(
        draft.export()[key], load_file(folders("glm4_moe") / "model.safetensors")[key].bfloat16().float()
    )


LLAMA = SIZES | {"model_type": "llama", "rope_theta": 1e4}
TWO_HEADS = [f"model.layers.{layer}.input_layernorm.weight" for layer in (8, 9)]


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ({}, MIMO),
        ({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}, MIMO),
        ({"model_type": "qwen3", "head_dim": 128}, DEEPSEEK_PLAIN),
        ({"model_type": "qwen3_moe", "num_experts": 8}, DEEPSEEK_PLAIN),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, DEEPSEEK_PLAIN),
    ],
)
def test_mimos_layout_is_used_only_where_the_targets_config_makes_a_plain_layer(config, layout):
    assert plan_heads(LLAMA | config, [], None).layout is layout


@pytest.mark.parametrize(
    ("config", "tensors", "keys", "message"),
    [
        ({"model_type": "gemma2"}, [], {}, "for a gemma2 target. Set draft.type: eagle3"),
        ({"quantization_config": {"quant_method": "fp8"}}, [], {}, "Use the unquantized model"),
        ({"architectures": ["MiMoForCausalLM"]}, [], {"heads": 3}, "only one MTP head"),
        ({"model_type": "deepseek_v3"}, ["model.layers.3.mlp.experts.0.up_proj.weight"], {}, "ships no MTP head"),
        ({"model_type": "deepseek_v3"}, TWO_HEADS, {"heads": 1}, "ships 2 MTP heads"),
        ({"model_type": "deepseek_v3"}, TWO_HEADS, {}, "Set draft.steps: 2"),
        ({}, [], {"heads": 2, "steps": 4}, "Set draft.steps: 2"),
        ({}, [], {"vocab_size": 100}, "Leave draft.vocab_size out"),
    ],
)
def test_what_vllm_would_not_honour_is_refused(config, tensors, keys, message):
    with pytest.raises(UserError, match=message):
        plan_for(LLAMA | config, tensors, DraftSettings(type="mtp", **keys))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("qwen3_5", {"text_config": {"mtp_num_hidden_layers": 3}}), ("deepseek_v3", {"num_nextn_predict_layers": 3})],
)
def test_more_heads_than_are_shipped_start_as_copies(targets, name, overrides):
    draft = make_draft(targets(name), 3, disturbed=False)
    torch.testing.assert_close(draft.blocks[2].state_dict(), draft.blocks[0].state_dict())
    assert draft.target_overrides == overrides


@pytest.mark.parametrize(("name", "heads"), [("llama", 3), ("qwen3_next", None)])
def test_a_warm_start_continues_from_its_folder_and_not_from_the_target(targets, tmp_path, name, heads):
    earlier = make_draft(targets(name), heads)
    (tmp_path / "config.json").write_text(json.dumps(earlier.config))
    save_file({key: tensor.clone() for key, tensor in earlier.export().items()}, tmp_path / "model.safetensors")

    def start(**keys):
        settings = DraftSettings(type="mtp", **keys)
        return init_draft(targets(name), settings, [], None, make_batch, CPU, torch.float32, str(tmp_path))

    torch.testing.assert_close(start().export(), earlier.export(), rtol=0, atol=0)
    for steps in (2, 4) if heads else ():
        with pytest.raises(UserError, match=r"Set draft\.steps: 3"):
            start(steps=steps)


def test_another_targets_heads_are_refused(targets):
    draft = make_draft(targets("qwen3_5"))
    with pytest.raises(UserError, match="layout, but this target takes"):
        from_export(draft.config, draft.export(), targets("llama"), "it", None)


def test_a_refusal_comes_before_any_states(project):
    project.data(sums(0, 8))
    project.recipe(draft={"type": "mtp", "heads": 2})
    with pytest.raises(UserError, match=r"demo\.yaml.*Set draft\.steps: 2"):
        project.run()
    assert project.count("tokens") == project.count("states") == 0


@pytest.mark.slow
def test_one_run_fine_tunes_a_head_on_the_last_state_alone_and_leaves_the_target(project, folders):
    project.target = folders("deepseek_v3")
    before = {file: file.read_bytes() for file in project.target.iterdir()}
    project.data(sums(0, 8))
    project.recipe(draft={"type": "mtp", "epochs": 4, "batch_tokens": 256}, states={"codec": "int4"})
    project.run()
    assert project.pipeline().states.shape == (1, 64)
    assert {file: file.read_bytes() for file in project.target.iterdir()} == before
    [draft] = project.status()["drafts"]
    tuned, shipped = (load_file(f"{folder}/model.safetensors") for folder in (draft["path"], project.target))
    changes = [(tuned[key] - shipped[key]).abs().max() for key in tuned if "correction_bias" not in key]
    assert min(changes) > 0 and max(changes) < 0.05 and len(draft["predicted"]["per_position"]) == 3
