import json
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hs_assets.states import shards
from hs_assets.states.capture import capture
from hs_assets.states.codec import ERROR_BOUNDS
from hs_assets.states.shards import EncodedBatch, Shard, codec_of
from hs_assets.tokens.chunks import read_samples
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.capture import Altered, tokenized
from hs_assets_tests.support.tiny import QUICKSTART, sums
from hs_assets_tests.support.torch_engine import one_at_a_time

CPU = torch.device("cpu")


@pytest.mark.parametrize("codec", ["bf16", "int8", "int4"])
def test_stored_states_equal_transformers_one_conversation_at_a_time(project, codec):
    rows = [json.loads(line) for line in QUICKSTART.read_text().splitlines()[:12]]
    pipeline, pairs, engine = tokenized(project, rows, states={"layers": list(range(7)), "codec": codec})
    manifests = list(capture(pairs, pipeline.states, lambda: engine, Progress()))
    model = AutoModelForCausalLM.from_pretrained(project.target)
    for (tokens, states), manifest in zip(pairs, manifests, strict=True):
        shard, errors = Shard(states), []
        for sample, entry in zip(read_samples(tokens), shard.index(), strict=True):
            stored = EncodedBatch(codec_of(pipeline.states), [(shard, entry)], CPU).decode(torch.float32)
            assert np.array_equal(stored.input_ids, sample.input_ids)
            assert np.array_equal(stored.loss_mask, sample.loss_mask)
            expected = one_at_a_time(model, [stored.input_ids.astype(np.int64)])
            errors.append((stored.states - expected).norm(dim=-1) / expected.norm(dim=-1))
        assert torch.cat(errors).mean(0).max() < ERROR_BOUNDS[codec]
        assert torch.cat(errors).max() < {"bf16": 0.004, "int8": 0.015, "int4": 0.25}[codec]  # of any one token
        assert torch.cat(errors).mean(0).tolist() == pytest.approx(manifest.facts["codec_error"], rel=0.02)


@pytest.mark.parametrize("codec", ["bf16", "int8"])
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_zero_or_non_finite_state_is_never_committed(project, value, codec):
    def spoil(states):
        states[3, 1] = value
        return states

    pipeline, pairs, engine = tokenized(project, sums(0, 8), states={"codec": codec})
    with pytest.raises(UserError, match="zero or non-finite state at layer 3 for conversation 'sum-0'"):
        list(capture(pairs, pipeline.states, lambda: Altered(engine, spoil), Progress()))
    assert not [file for file in (project.store / "states").rglob("*") if file.is_file()]


def test_a_missing_state_is_never_committed(project):
    pipeline, pairs, engine = tokenized(project, sums(0, 8))
    with pytest.raises(UserError, match="states of shape"):
        list(capture(pairs, pipeline.states, lambda: Altered(engine, lambda states: states[1:]), Progress()))
    assert project.count("states") == 0


def test_a_chunk_over_its_codecs_bound_is_never_committed(project):
    def drown(states):  # some tokens lie so far from the rest that the codec cannot resolve both
        states[::3] /= 1000
        return states

    pipeline, pairs, engine = tokenized(project, sums(0, 8))
    with pytest.raises(UserError, match=r"over its bound of 15\.0%.*codec: int8"):
        list(capture(pairs, pipeline.states, lambda: Altered(engine, drown), Progress()))
    assert project.count("states") == 0


def test_a_slow_store_holds_the_engine_back(project, monkeypatch):
    pipeline, pairs, engine = tokenized(project, sums(0, 80))
    staged, peaks, lock, write = [0], [], threading.Lock(), shards.write_part

    def count(states):
        with lock:
            staged[0] += len(states)
            peaks.append(staged[0])
        return states

    def write_slowly(writer, part, samples, encoded):
        time.sleep(0.1)
        entries = write(writer, part, samples, encoded)
        with lock:
            staged[0] -= len(encoded["codes"])
        return entries

    monkeypatch.setattr(shards, "write_part", write_slowly)
    bound = 300 * codec_of(pipeline.states).bytes_per_token
    manifests = list(capture(pairs, pipeline.states, lambda: Altered(engine, count), Progress(), bound))
    assert sum(manifest.facts["tokens"] for manifest in manifests) > 3000
    assert 128 < max(peaks) <= 300


def test_a_flipped_bit_is_found_when_its_sample_is_read(project):
    pipeline, pairs, engine = tokenized(project, sums(0, 8))
    list(capture(pairs, pipeline.states, lambda: engine, Progress()))
    shard = Shard(pairs[0][1])
    file, entry = Path(pipeline.store.url(shard.folder), "part-00000.safetensors"), shard.index()[1]
    data = bytearray(file.read_bytes())
    data[shard.segments["offset"][1] + 2000] ^= 1
    file.write_bytes(data)
    EncodedBatch(codec_of(pipeline.states), [(shard, shard.index()[0])], CPU)
    with pytest.raises(UserError, match="does not match its checksum"):
        EncodedBatch(codec_of(pipeline.states), [(shard, entry)], CPU)
