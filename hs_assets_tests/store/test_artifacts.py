import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.filesystem import FileSystem, StoreError
from hs_assets.store.store import Damaged, Record, Store
from hs_assets.store.tensors import DTYPES, write_tensors
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.artifacts import race


@pytest.fixture(params=["disk", "object store"])
def artifact(request, tmp_path):
    return Artifact(Store(tmp_path if request.param == "disk" else f"memory://{tmp_path.name}"), "stage/chunk")


def commit(artifact, data):
    with Writer(artifact) as writer:
        writer.write("data", data)
        return writer.commit(size=len(data))


def test_nothing_shows_before_the_commit_or_stays_after_a_failure(artifact):
    with pytest.raises(RuntimeError), Writer(artifact) as writer:
        writer.write("data", b"half")
        assert artifact.committed() is None
        raise RuntimeError
    assert artifact.store.names(artifact.path) == []


def test_the_first_commit_stands_and_sweeps_up_after_dead_writers(artifact):
    Writer(artifact).write("data", b"killed")
    first = commit(artifact, b"first")
    assert commit(artifact, b"second") == first
    assert artifact.read("data") == b"first"
    assert artifact.store.names(artifact.path) == sorted([first.writer, "manifest.json"])


def in_another_process(code, store):
    """The code has `store`, `Artifact` and `Writer`."""
    imports = "from hs_assets.store.artifacts import Artifact, Store, Writer"
    subprocess.run([sys.executable, "-c", f"{imports}\nstore = Store({store.url('')!r})\n{code}"], check=True)


def test_a_writer_that_loses_in_mid_file_takes_the_winners_commit(store):
    winner = "with Writer(Artifact(store, 'chunk')) as writer: writer.write('data', b'winner'); writer.commit()"
    artifact = Artifact(store, "chunk")
    with Writer(artifact) as loser:
        loser.write("first", b"loser")
        with loser.create("data") as stream:
            stream.write(b"loser")
            in_another_process(winner, store)
        loser.write("last", b"loser")
        standing = loser.commit()
    assert standing == artifact.committed() and artifact.read("data") == b"winner"
    assert store.names("chunk") == sorted([standing.writer, "manifest.json"])


def test_removing_a_checkpoint_spares_another_trainer_that_is_writing_it(store):
    artifact = Artifact(store, "checkpoints/draft/1")
    with Writer(artifact) as writer:
        with writer.create("data") as stream:
            stream.write(b"sound")
            in_another_process(f"Artifact(store, {artifact.path!r}).remove()", store)
        writer.commit()
    assert artifact.read("data") == b"sound"
    artifact.remove()
    assert store.files("checkpoints") == {}


def test_racing_writers_agree_on_one_winner(store):
    for attempt in range(10):
        artifact = Artifact(store, str(attempt))
        manifests = race(artifact)
        assert {manifest.facts["number"] for manifest in manifests} == set(artifact.read("data"))


@pytest.mark.parametrize("harm", [lambda file: file.write_bytes(b"soUnd"), Path.unlink])
def test_damage_is_found_on_reading(store, harm):
    artifact = Artifact(store, "chunk")
    commit(artifact, b"sound")
    harm(Path(store.url(artifact.folder()), "data"))
    with pytest.raises(UserError, match="does not match its checksum"):
        artifact.read("data")
    assert store.names("chunk") == []


def test_a_newer_format_is_refused(store):
    artifact = Artifact(store, "chunk")
    commit(artifact, b"")
    store.replace("chunk/manifest.json", Record(format=99))
    with pytest.raises(UserError, match="newer hs-assets"):
        artifact.committed()


def test_an_unwritable_store_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write .*HS_ASSETS_STORE"):
        commit(Artifact(Store(tmp_path / "file"), "chunk"), b"")


def test_the_safetensors_library_reads_our_files(store):
    tensors = {str(dtype): (torch.rand(3, 5) * 100).to(dtype) for dtype in DTYPES} | {"scalar": torch.tensor(2.0)}
    artifact = Artifact(store, "chunk")
    with Writer(artifact) as writer:
        write_tensors(writer, "t.safetensors", tensors)
        writer.commit()
    torch.testing.assert_close(safetensors.torch.load_file(store.url(f"{artifact.folder()}/t.safetensors")), tensors)


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a", "s3://key:hun/ter2@bucket", "s3://bucket?secret=hunter2"])
def test_a_url_with_a_secret_is_refused_and_not_shown(url):
    with pytest.raises(UserError, match="holds a password") as refusal:
        Store(url)
    assert "ter2" not in str(refusal.value)


def test_a_stretch_fills_several_buffers_unless_the_file_is_short(artifact):
    commit(artifact, b"0123456789")
    path, buffers = f"{artifact.folder()}/data", [memoryview(bytearray(size)) for size in (2, 3)]
    assert artifact.store.read_into(path, 4, buffers)
    assert list(map(bytes, buffers)) == [b"45", b"678"]
    assert not artifact.store.read_into(path, 6, buffers)


def test_a_bad_transfer_discards_nothing_and_a_draft_keeps_its_files(store):
    chunk, draft = Artifact(store, "states/a"), Artifact(store, "drafts/a")
    for artifact in (chunk, draft):
        file = Path(store.url(f"{artifact.path}/{commit(artifact, b'sound').writer}/data"))
        artifact.handle_damage("data")
        assert artifact.confirm_or_discard()
        file.write_bytes(b"cut")
        assert not artifact.confirm_or_discard() and not artifact.committed()
        assert file.exists() == (artifact is draft)


@pytest.mark.parametrize("stale_size", [None, 2], ids=["not listed", "listed short"])
def test_a_stale_listing_costs_no_sound_result(artifact, monkeypatch, stale_size):
    def stale_listing(store, folder, real=Store.files):
        return {path: stale_size for path in real(store, folder) if stale_size}

    monkeypatch.setattr(Store, "files", stale_listing)
    commit(artifact, b"sound")
    assert artifact.confirm_or_discard() and not artifact.damage_errors()
    assert artifact.read("data") == b"sound"


def test_one_bad_read_is_no_fault_in_a_thorough_check(artifact, monkeypatch):
    manifest, bad_reads = commit(artifact, b"sound"), ["another checksum"]

    def checksum(store, path, real=Store.checksum):
        return bad_reads.pop() if bad_reads else real(store, path)

    monkeypatch.setattr(Store, "checksum", checksum)
    assert artifact.damaged_files(manifest, thorough=True) == [] and not bad_reads


def test_a_file_that_was_cut_off_is_not_committed(artifact):
    with pytest.raises(Damaged, match="cut off"), Writer(artifact) as writer:
        writer.write("data", b"sound")
        artifact.store.touch(*artifact.leftovers(None))
        writer.commit()
    assert not artifact.committed()


def test_a_name_is_never_taken_for_a_pattern(artifact):
    for name in ("a1", "a[1]"):
        artifact.store.touch(f"automation/{name}/ledger.json")
    artifact.store.delete("automation/a[1]")
    assert list(artifact.store.files("automation")) == ["automation/a1/ledger.json"]


class Note(Record):
    text: str
    number: int


def test_no_flipped_bit_changes_what_a_record_says(store):
    note = Note(text="weights", number=7)
    for path, otherwise in (("targets/a.json", note), ("prompts/a.json", None)):
        store.publish(path, note)
        whole = (file := Path(store.url(path))).read_bytes()
        for bit in range(8 * len(whole)):
            data = bytearray(whole)
            data[bit // 8] ^= 1 << bit % 8
            file.write_bytes(data)
            assert store.read(path, Note) in (note, otherwise)
        assert store.publish(path, note) == store.read(path, Note) == note


def test_a_record_without_its_checksum_is_damaged(store):
    store.publish("targets/a.json", Note(text="weights", number=7))
    store.delete_files(["copies/targets/a.json"])
    Path(store.url("targets/a.json")).write_text('{"format": 1, "text": "weights", "number": 8}')
    with pytest.raises(Damaged):
        store.read("targets/a.json", Note)


def test_a_record_that_cannot_be_made_again_outlives_either_of_its_copies(artifact):
    store, note = artifact.store, Note(text="released", number=1)
    store.replace("releases/a/1.json", note)
    for lost in ("releases/a/1.json", "copies/releases/a/1.json") * 2:
        store.delete_files([lost])
        assert (store.names("releases/a"), store.read("releases/a/1.json", Note)) == (["1.json"], note)
        store.repair("releases/a/1.json")
    store.delete("releases/a/1.json")
    assert (store.names("releases/a"), store.read("releases/a/1.json", Note)) == ([], None)


def test_a_broken_link_in_a_records_place_is_named(store, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    store.touch("prompts/other")
    Path(store.url("prompts/a.json")).symlink_to("gone")
    with pytest.raises(UserError, match=r"a\.json cannot be written.*broken link"):
        store.publish("prompts/a.json", Record())


def test_a_disk_without_hard_links_is_named(store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("os.link", refuse)
    with pytest.raises(UserError, match="has no hard links"):
        store.publish("prompts/a.json", Record())
    assert store.names("prompts") == []


def test_an_object_stores_errors_are_told_from_the_callers_by_type(tmp_path):
    botocore = pytest.importorskip("botocore.exceptions")
    store = Store(f"memory://{tmp_path.name}")
    with pytest.raises(StoreError, match=r"Cannot write .*Check the bucket"), store.create("a"):
        raise botocore.NoCredentialsError
    with pytest.raises(KeyError), store.create("a"):
        raise KeyError("botocore")


@pytest.mark.parametrize("damaged", ["recipes/a.json", "copies/recipes/a.json"])
def test_a_delete_that_stops_halfway_leaves_no_unreadable_record(store, monkeypatch, damaged):
    store.publish("recipes/a.json", Record())
    Path(store.url(damaged)).write_text("damaged")
    delete = FileSystem.delete

    def delete_and_stop(self, path):
        delete(self, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileSystem, "delete", delete_and_stop)
        store.delete("recipes/a.json")
    assert store.read("recipes/a.json", Record) == (None if damaged.startswith("copies") else Record())
    store.delete("recipes/a.json")
    assert store.names("recipes") == []


def test_a_record_that_the_disk_cut_off_is_never_put_in_place(store, monkeypatch):
    monkeypatch.setattr("hs_assets.store.filesystem._sync_folder_of", lambda file: os.truncate(file, 5))
    with pytest.raises(StoreError, match="kept only a part"):
        store.publish("recipes/a.json", Record())
    assert store.files("") == {}
