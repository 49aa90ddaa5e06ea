import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig, MistralConfig

from hs_assets.engines.torch.capture import TorchForward
from hs_assets.engines.torch.packing import SHORTEST_SHARED, pack
from hs_assets_tests.support.packing import relatives
from hs_assets_tests.support.tiny import SIZES, make_model


@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=8))
def test_a_row_stands_only_for_tokens_with_its_whole_history(recipes):
    samples = relatives(*recipes)
    packed = pack(samples, torch.device("cpu"))
    histories = [tuple(sample[: end + 1]) for sample in samples for end in range(len(sample))]
    meaning = dict(zip(packed.layout.sources.tolist(), histories, strict=True))
    assert [meaning[row] for row in packed.layout.sources.tolist()] == histories
    assert packed.expand(packed.input_ids[0]).tolist() == [history[-1] for history in histories]
    assert packed.expand(packed.position_ids[0]).tolist() == [len(history) - 1 for history in histories]
    assert len(meaning) == packed.input_ids.shape[1] < len(set(histories)) + SHORTEST_SHARED * len(samples)


@pytest.mark.parametrize("config", [LlamaConfig(**SIZES), MistralConfig(**SIZES, sliding_window=24)], ids=type)
def test_sharing_a_prefix_changes_no_state(config):
    engine, samples = TorchForward(make_model(config).get_decoder(), [0, 3]), relatives("xya", "z", "xb", "xy", "xya")
    assert pack(samples, engine.device).input_ids.shape[1] < sum(map(len, samples)) / 2
    torch.testing.assert_close(engine(samples), torch.cat([engine([ids]) for ids in samples]), rtol=1e-3, atol=1e-3)
