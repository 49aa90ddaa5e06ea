"""Each peer's own loader reads our export. A test is skipped unless its peer is installed."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hs_assets_tests.support.export import exported
from hs_assets_tests.support.tiny import sums


@pytest.fixture
def check(project):
    """Compares a sample, as a peer loaded it, with transformers."""
    model = AutoModelForCausalLM.from_pretrained(project.target)

    @torch.no_grad()
    def compare(ids, mask, layers, last=None, before_norm=None):
        states = torch.stack(model(ids[None], output_hidden_states=True).hidden_states, 2)[0]
        pairs = [(layers, states[:, [2, 4, 5]].flatten(1))]
        if last is not None or before_norm is not None:
            pairs.append((model.model.norm(before_norm.float()) if last is None else last, states[:, -1]))
        for found, expected in pairs:
            assert (found - expected).norm() / expected.norm() < 0.01
        assert 0 < mask.sum() < len(mask) == len(ids)

    return compare


def export(project, name):
    project.data(sums(0, 10))
    project.recipe()
    project.capture()
    return exported(project, name)


def test_modelopt(project, check):
    peer = pytest.importorskip("modelopt.torch.speculative.eagle.utils")
    dataset = peer.OfflineSupervisedDataset(sorted(export(project, "modelopt").iterdir()), answer_only_loss=True)
    assert len(dataset) == 10
    for row in dataset:
        check(row["input_ids"], row["loss_mask"], row["aux_hidden_states"], row["base_model_hidden_states"])


def test_specforge(project, check):
    eagle3 = pytest.importorskip("specforge.algorithms.eagle3.data")
    from specforge.algorithms.common import dflash_family_data as dflash
    from specforge.runtime.data_plane.feature_store import LocalFeatureStore

    references = eagle3.build_offline_reader(str(export(project, "specforge")), run_id="a", ttt_length=3, max_len=99)
    assert len(references.read()) == 10
    for reference in references:
        row = eagle3.normalize_offline_sample(LocalFeatureStore("a").get(reference)[0], 99)
        check(*(row[name][0] for name in ("input_ids", "loss_mask", "hidden_state", "target")))
        row = dflash.normalize_dspark_offline_sample(
            torch.load(reference.feature_store_uri.removeprefix("file://")), 99
        )
        check(*(row[name][0] for name in ("input_ids", "loss_mask", "hidden_states", "target_last_hidden_states")))


def test_speculators(project, check):
    peer = pytest.importorskip("speculators.train.data")
    from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

    out = export(project, "speculators")
    dataset = peer.ArrowDataset(99, out, on_missing="raise")
    assert len(dataset) == 10
    for number in range(10):
        row = dataset[number]
        check(row["input_ids"], row["loss_mask"], row["hidden_states"], before_norm=row["verifier_last_hidden_states"])
    _, kept = build_vocab_mappings_from_distribution(torch.load(out / "token_freq.pt", weights_only=True), 64, 512)
    assert kept[row["input_ids"][row["loss_mask"]]].all()
