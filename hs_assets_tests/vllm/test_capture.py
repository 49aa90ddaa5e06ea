"""Most tests share one engine, whose small steps and small cache split every sample and make requests wait."""

import threading
import time
import weakref

import numpy as np
import pytest
import torch

from hs_assets.engines.capture import CaptureRequest, capture_batch
from hs_assets.engines.capture_check import CaptureCheck
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.engines.vllm import connector
from hs_assets.engines.vllm.capture import VllmCaptureEngine
from hs_assets.engines.vllm.connector import RECEIVE_BUFFER, StatesConnector
from hs_assets.states import shards
from hs_assets.states.capture import capture
from hs_assets.states.shards import EncodedBatch, Shard, codec_of
from hs_assets.utils.errors import CheckFailed, UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.capture import tokenized
from hs_assets_tests.support.request_log import request_log
from hs_assets_tests.support.stores import live_states
from hs_assets_tests.support.targets import pinned, relative_error, spec_of
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.torch_engine import samples

LAYERS = [1, 4, 7]  # the top layer too, which is stored both before and after the norm


@pytest.fixture(scope="module")
def started(target):
    arguments = {"max_num_batched_tokens": 96, "max_num_seqs": 8, "kv_cache_memory_bytes": 12 << 20}
    return VllmCaptureEngine(pinned(target), spec_of(pinned(target), LAYERS), arguments, 1024)


@pytest.fixture
def engine(started, target):
    started.check = CaptureCheck(pinned(target), spec_of(pinned(target), LAYERS))
    started.batch_tokens = 128
    yield started
    assert not RECEIVE_BUFFER.arrived


@pytest.fixture(scope="module")
def reference(target):
    return TorchForward.load(pinned(target), spec_of(pinned(target), LAYERS))


@pytest.fixture
def job(project, engine):
    """Captures so many rows with the shared engine."""

    def run(rows, staging_bytes=1 << 30, layers=LAYERS):
        pipeline, pairs, _ = tokenized(project, sums(0, rows), states={"layers": layers})
        return list(capture(pairs, pipeline.states, lambda: engine, Progress(), staging_bytes))

    return run


def test_states_equal_the_torch_engines_from_one_token_to_the_last_position(engine, reference):
    batches = [samples(30, 1, 300), samples(1024), samples(128, 129, 127, 2), samples(30, 30)]
    for batch, result in zip(batches, engine.stream(map(CaptureRequest, batches), 500), strict=True):
        assert relative_error(result.states, reference(batch)) < 1e-4


def test_shards_of_the_two_engines_are_interchangeable(project, engine):
    pipeline, pairs, torch_engine = tokenized(project, sums(0, 24), states={"layers": LAYERS, "codec": "int8"})
    manifests = list(capture(pairs[:2], pipeline.states, lambda: engine, Progress()))
    manifests = list(capture(pairs, pipeline.states, lambda: torch_engine, Progress()))
    assert [manifest.facts["engine"] for manifest in manifests] == ["vllm", "vllm", "torch"]
    metrics = manifests[1].facts["capture_check"]
    assert max(metrics["layer_error"], metrics["norm_error"]) < 1e-4
    assert metrics["logprob_error"] < 0.02
    entries = [(shard, entry) for _, out in pairs for shard in [Shard(out)] for entry in shard.index()]
    batch = EncodedBatch(codec_of(pipeline.states), entries, torch.device("cpu")).decode(torch.float32)
    expected = torch_engine(np.split(batch.input_ids, np.cumsum(batch.lengths)[:-1]))
    assert len(entries) == 24
    assert relative_error(batch.states, expected) < 0.015


def test_the_requests_of_a_log_share_the_states_of_their_history(project, engine):
    pipeline, pairs, torch_engine = tokenized(project, request_log(4, 4), states={"layers": LAYERS, "codec": "int8"})
    manifests = list(capture(pairs, pipeline.states, lambda: engine, Progress()))
    assert all(manifest.facts["capture_check"]["logprob_error"] < 0.02 for manifest in manifests)
    stored = live_states(pipeline)
    for input_ids, _, states in stored.values():
        assert relative_error(states, torch_engine([input_ids.numpy()])) < 0.015
    last_requests = sum(len(stored[f"<{number}-3>"][0]) for number in range(4))
    assert sum(manifest.facts["distinct_tokens"] for manifest in manifests) == last_requests


def test_vllm_never_runs_dry_between_batches_or_chunks(job, monkeypatch):
    steps, build = [], StatesConnector.build_connector_meta

    def watched(self, scheduler_output):
        steps.append(scheduler_output.total_num_scheduled_tokens)
        return build(self, scheduler_output)

    monkeypatch.setattr(StatesConnector, "build_connector_meta", watched)
    assert len(job(40)) == 5
    busy = np.trim_zeros(steps)
    assert len(busy) > 10
    assert set(busy[:-1]) == {96}


def test_a_capture_many_times_the_staging_bound_stays_under_it(job, engine, monkeypatch):
    """Counts the bytes of every tensor from its gather until it is freed, and of every part until it is written."""
    lock, held, peaks = threading.Lock(), [0], []
    gather, write, encode = StatesConnector._gather, shards.write_part, shards.Codec.encode

    def count(size):
        with lock:
            held[0] += size
            peaks.append(held[0])

    def counted_gather(self, *arguments):
        states = gather(self, *arguments)
        count(states.nbytes)
        weakref.finalize(states, count, -states.nbytes)
        return states

    def counted_encode(self, states, calibration):
        count(len(states) * self.bytes_per_token)
        return encode(self, states, calibration)

    def slow_write(writer, part, samples, encoded):
        time.sleep(0.4)
        entries = write(writer, part, samples, encoded)
        count(-sum(encoded[name].nbytes for name in ("scales", "nibbles", "codes")))
        return entries

    monkeypatch.setattr(StatesConnector, "_gather", counted_gather)
    monkeypatch.setattr(shards.Codec, "encode", counted_encode)
    monkeypatch.setattr(shards, "write_part", slow_write)
    bound = 400_000
    manifests = job(200, bound)
    assert sum(manifest.facts["tokens"] for manifest in manifests) * engine.token_bytes > 15 * bound
    assert bound / 2 < max(peaks) <= bound
    assert held == [0]


def skipped_norm(monkeypatch):
    monkeypatch.setattr(connector.get_kv_transfer_group(), "norm", lambda states: states)


def zero_states(monkeypatch):
    gather = StatesConnector._gather
    monkeypatch.setattr(StatesConnector, "_gather", lambda self, cache, slots: gather(self, cache * 0, slots))


def short_states(monkeypatch):
    gather = StatesConnector._gather
    monkeypatch.setattr(StatesConnector, "_gather", lambda self, cache, slots: gather(self, cache, slots[1:]))


def lost_result(monkeypatch):
    finish, lost = StatesConnector.request_finished_all_groups, RECEIVE_BUFFER.wanted.stop + 1

    def forgetful(self, request, blocks):
        return (False, None) if request.kv_transfer_params["key"] == lost else finish(self, request, blocks)

    monkeypatch.setattr(StatesConnector, "request_finished_all_groups", forgetful)


def other_tokens(monkeypatch):
    made = connector.FinishedRequest
    monkeypatch.setattr(connector, "FinishedRequest", lambda key, name, ids, slots: made(key, name, ids[::-1], slots))


def failed_write(monkeypatch):
    def fail(*arguments):
        raise UserError("The disk is full.")

    monkeypatch.setattr(shards, "write_part", fail)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (skipped_norm, "final norm was skipped"),
        (zero_states, "zero or non-finite state at layer 1"),
        (short_states, "returned states of shape"),
        (lost_result, "returned no states for 1 of"),
        (other_tokens, "for other tokens"),
        (failed_write, "disk is full"),
    ],
)
def test_a_fault_is_named_commits_nothing_and_leaves_the_engine_clean(
    job, project, engine, reference, monkeypatch, plant, message
):
    with monkeypatch.context() as patch:
        plant(patch)
        with pytest.raises(UserError, match=message):
            job(8 if plant is lost_result else 32)
    assert not [file for file in (project.store / "states").rglob("*") if file.is_file()]
    assert not RECEIVE_BUFFER.arrived
    assert relative_error(capture_batch(engine, samples(1000, 7)), reference(samples(1000, 7))) < 1e-4
    assert not engine._llm.llm_engine.engine_core.engine_core.scheduler.requests


def test_layers_off_by_one_are_named(job, project, engine, target):
    asked = [2, 5, 7]  # as if the engine had forgotten that vLLM counts the embedding
    engine.check = CaptureCheck(pinned(target), spec_of(pinned(target), asked))
    with pytest.raises(CheckFailed, match="layer 2 is the output of layer 1, so the layers are off by -1"):
        job(8, layers=asked)
    assert project.count("states") == 0


@pytest.mark.parametrize(
    ("ids", "message"), [(np.zeros(1025, int), r"Set tokens\.max_length: 1024"), (np.array([1, 9999]), "refused")]
)
def test_a_sample_that_vllm_cannot_run_is_named(engine, ids, message):
    with pytest.raises(UserError, match=message):
        capture_batch(engine, [ids])
