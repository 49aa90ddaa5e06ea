import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

from hs_assets.states.codec import ERROR_BOUNDS, Codec
from hs_assets.states.shards import EncodedBatch, Shard, codec_of
from hs_assets_tests.support import tiny
from hs_assets_tests.support.codec import awkward_states, errors, round_trip


@given(
    name=st.sampled_from(list(ERROR_BOUNDS)),
    tokens=st.integers(1, 80),
    hidden=st.integers(16, 300),
    seed=st.integers(0, 99),
    size=st.sampled_from([1e-4, 1.0, 1e3]),
)
def test_any_size_stays_within_its_bound_and_its_declared_bytes(name, tokens, hidden, seed, size):
    codec, states = Codec(name, 4, hidden), awkward_states(tokens, hidden, seed, size)
    encoded, decoded = round_trip(codec, states)
    assert errors(states, decoded).max() < ERROR_BOUNDS[name]
    assert [(field, (t.dtype, t.shape[1:])) for field, t in encoded.items()] == list(codec.fields.items())
    assert sum(tensor.nbytes for tensor in encoded.values()) == tokens * codec.bytes_per_token


def test_int4_keeps_the_last_state_in_8_bits():
    states = awkward_states(200, 576)
    eight, four = (round_trip(Codec(name, 4, 576), states)[1] for name in ("int8", "int4"))
    torch.testing.assert_close(four[:, -1], eight[:, -1])
    assert errors(states, eight).max() < 0.005 < errors(states, four)[:-1].min()


def test_sizes_against_bfloat16():
    sizes = [Codec(name, 4, 4096).bytes_per_token for name in ("bf16", "int8", "int4")]
    assert sizes == [32768, 16896, 10752]


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_decoder_in_the_docs_reads_a_stored_chunk(project, tmp_path, name):
    tiny.save_target(tmp_path / "odd", LlamaConfig(**tiny.SIZES | {"hidden_size": 72}))
    project.data(tiny.sums(0, 8))
    project.recipe(target={"model": str(tmp_path / "odd")}, states={"codec": name, "layers": [1, 4]})
    pipeline, namespace = project.capture(), {}
    exec((tiny.ROOT / "docs/storage.md").read_text().split("```python")[1].split("```")[0], namespace)
    shard = Shard(pipeline.artifact("states", pipeline.inputs().chunks[0].digest))
    for number, entry in enumerate(shard.index()):
        ours = EncodedBatch(codec_of(pipeline.states), [(shard, entry)], torch.device("cpu")).decode(torch.float32)
        theirs = namespace["decode"](pipeline.store.url(shard.folder), 0, number)
        torch.testing.assert_close(torch.from_numpy(theirs).float(), ours.states, rtol=1e-4, atol=1e-4)
