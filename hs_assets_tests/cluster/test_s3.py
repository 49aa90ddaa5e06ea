"""The store on a real S3 server."""

import math
import os
import threading

import pytest
import s3fs
import torch
from botocore.exceptions import ClientError

from benchmarks.servers.seaweed import BUCKET
from hs_assets.store import transfers
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Damaged, Record, Store
from hs_assets.tools.gc import Garbage
from hs_assets.tools.verify import verify
from hs_assets.training.checkpoints import Checkpoints
from hs_assets.training.dataset import DraftDataset
from hs_assets.training.distributed import Ranks
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support import tiny
from hs_assets_tests.support.artifacts import race
from hs_assets_tests.support.stores import captured, collect_until_killed, live_states
from hs_assets_tests.support.tiny import sums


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


@pytest.mark.parametrize("parts", [0, 1, 2, 3.5])
def test_a_file_goes_up_in_parts_and_comes_down_once(store, s3, parts):
    data, artifact, since = os.urandom(int(parts * transfers.PART_BYTES)), Artifact(store, "large"), len(s3.requests)
    with Writer(artifact) as writer:
        with writer.create("data") as stream:
            stream.write(data[:1001])
            stream.write(data[1001:])
        writer.commit()
    assert artifact.read("data") == data
    file = f"/{artifact.folder()}/data"  # the cluster's sensor uses this server too
    requests = [(method, path) for method, path, *_ in s3.requests[since:] if file in path]
    assert sum(method == "PUT" for method, _ in requests) == max(1, math.ceil(parts))
    assert sum(method == "GET" for method, _ in requests) == math.ceil(parts)


def test_parts_travel_together_and_never_more_than_the_limit(store, monkeypatch):
    """Each request waits for a second one, so parts that were sent in turn would break the barrier."""
    pair, active, most = threading.Barrier(2, timeout=30), [], []

    def in_pairs(request):
        def paired(*arguments):
            active.append(1)
            most.append(len(active))
            pair.wait()
            result = request(*arguments)
            active.pop()
            return result

        return paired

    monkeypatch.setattr(transfers, "_part_slots", threading.BoundedSemaphore(2))
    monkeypatch.setattr(transfers._Upload, "_send_part", in_pairs(transfers._Upload._send_part))
    monkeypatch.setattr(transfers.s3, "read", in_pairs(transfers.s3.read))
    data = os.urandom(4 * transfers.PART_BYTES)
    with store.create("file") as stream:
        stream.write(data)
    with store.open("file") as stream:
        assert stream.read() == data
    assert (len(most), max(most)) == (8, 2)


def test_a_part_that_is_refused_fails_the_write_and_leaves_no_object_and_no_upload(store, s3, monkeypatch):
    def refuse_second_part(fs, send=transfers.s3.upload_part, **arguments):
        if arguments["PartNumber"] == 2:
            raise ClientError({"Error": {"Code": "AccessDenied"}}, "UploadPart")
        return send(fs, **arguments)

    monkeypatch.setattr(transfers.s3, "upload_part", refuse_second_part)
    with pytest.raises(UserError, match=r"Cannot write .*AccessDenied"), store.create("file") as stream:
        stream.write(bytes(3 * transfers.PART_BYTES))
    assert store.names("") == [] and s3.fs.list_multipart_uploads(BUCKET) == []
    assert transfers._part_slots._value == transfers.MAX_PARTS


def test_a_checkpoint_comes_down_once_and_a_damaged_one_gives_way_to_the_one_before(store, s3):
    checkpoints = Checkpoints(store, "draft", None, Ranks(), "rows")
    for step in (1, 2):
        checkpoints.save(step, [(name, torch.full([4], step)) for name in "ab"])
    since = len(s3.requests)
    assert checkpoints.find_latest(Progress()) == 2
    assert checkpoints.load("a", torch.zeros(4)).tolist() == [2] * 4
    assert sum(method == "GET" and ".safetensors" in path for method, path, *_ in s3.requests[since:]) == 1

    (file,) = s3.fs.glob(store.url("checkpoints/draft/*2/*/b.safetensors"))
    s3.fs.pipe_file(file, bytes(s3.fs.size(file)))
    with pytest.raises(Damaged):  # for which a run plans again
        checkpoints.load("b", torch.zeros(4))
    assert checkpoints.find_latest(Progress()) == 1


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


def test_a_gc_that_is_stopped_again_and_again_leaves_no_damage_and_ends(project, store, monkeypatch):
    project.data(sums(0, 16))
    project.recipe(dataset={"limit": 16})
    captured(project)
    project.data(sums(0, 7))
    project.recipe(dataset={"max_lost": 1})
    captured(project)
    deletions = 1
    while collect_until_killed(deletions, monkeypatch):
        deletions += 1  # since `verify` restores a record's copy, each gc must get further than the last
        assert not verify(project.pipeline(), Progress())[0]
    assert deletions > 4 and not Garbage(store).bytes
    assert len(live_states(project.pipeline())) == 7
