"""The store on a real S3 server."""

import os

import pytest
import s3fs
import torch

from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Record, Store
from hs_assets.training.dataset import DraftDataset
from hs_assets.utils.errors import UserError
from hs_assets_tests.cluster.seaweed import BUCKET
from hs_assets_tests.support import tiny
from hs_assets_tests.support.artifacts import race


@pytest.fixture
def store(s3, project, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {**s3.settings, **s3.credentials, "HS_ASSETS_STORE": f"s3://{BUCKET}/{tmp_path.name}"}.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    return Store()


def test_a_local_run_makes_a_draft_and_reads_each_sample_with_one_ranged_request(project, store, s3):
    project.data(tiny.sums(0, 16))
    project.recipe(evaluation={"serve": False})
    project.run()
    (draft,) = project.status()["drafts"]
    assert draft["released"] and s3.fs.exists(f"{draft['path']}/model.safetensors")
    assert project.run() == 0
    assert not project.store.exists()

    dataset, since = DraftDataset(store, project.pipeline().inputs()), len(s3.requests)
    (batch,) = dataset.read([dataset.training], torch.device("cpu"), torch.float32)
    reads = [(method, bool(span), status) for method, path, span, status in s3.requests[since:] if "/part-" in path]
    assert reads == [("GET", True, 206)] * len(batch.lengths)


def test_racing_writers_agree_on_one_winner(store):
    for attempt in range(5):
        artifact = Artifact(store, str(attempt))
        manifests = race(artifact)
        assert {manifest.facts["number"] for manifest in manifests} == set(artifact.read("data"))
        assert len(store.fs.find(store.url(artifact.path))) == 2


def test_a_large_file_goes_up_in_parts_and_comes_down_once(store, s3):
    data, artifact, since = os.urandom(1 << 20) * 130, Artifact(store, "large"), len(s3.requests)
    with Writer(artifact) as writer:
        writer.write("data", data)
        writer.commit()
    assert artifact.read("data") == data
    requests = [(method, path, span) for method, path, span, _ in s3.requests[since:] if "/data" in path]
    assert sum("partNumber" in path for _, path, _ in requests) == 3
    assert sum(span.startswith("bytes=0-") for method, _, span in requests if method == "GET") == 1


def test_another_process_writes_are_seen_at_once(store, s3):
    store.replace("folder/first.json", Record())
    assert store.names("folder") == ["first.json"]
    assert store.read("folder/second.json", Record) is None
    s3.fs.pipe_file(store.url("folder/second.json"), s3.fs.cat_file(store.url("folder/first.json")))
    assert store.read("folder/second.json", Record) == Record()
    assert store.names("folder") == ["first.json", "second.json"]


def test_a_server_that_ignores_conditions_is_refused(store, monkeypatch):
    put = store.fs.pipe_file
    monkeypatch.setattr(store.fs, "pipe_file", lambda path, data, mode=None: put(path, data))
    with pytest.raises(UserError, match="ignores conditional writes"):
        store.publish("record.json", Record())


@pytest.mark.parametrize("act", [lambda s: s.publish("a", Record()), lambda s: s.names("a"), lambda s: s.delete("a")])
def test_a_wrong_key_is_named_and_not_shown(store, monkeypatch, act):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(UserError, match="the credentials") as refusal:
        act(Store())
    assert "not-the-key" not in str(refusal.value)


def test_an_object_that_was_cut_off_is_damage_and_no_error_of_the_store(store):
    store.replace("targets/a.json", Record())
    store.touch("targets/a.json")
    assert store.read("targets/a.json", Record) == Record()
    assert "restored" in store.repair("targets/a.json")
    assert not store.read_into("targets/a.json", 1000, [memoryview(bytearray(4))])


@pytest.mark.parametrize("act", [lambda s: s.read("a", Record), lambda s: s.names("a"), lambda s: s.files("a")])
def test_a_misspelt_bucket_is_no_empty_store(store, act):
    with pytest.raises(UserError, match="bucket does not exist"):
        act(Store("s3://misspelt/store"))


def test_a_record_whose_write_was_sent_twice_gets_its_copy(store, monkeypatch):
    store.publish("first.json", Record())
    put = store.fs.pipe_file
    monkeypatch.setattr(store.fs, "pipe_file", lambda *given, **mode: [put(*given, **mode) for _ in range(2)])
    store.publish("targets/a.json", Record())
    assert store.names("copies/targets") == ["a.json"]
