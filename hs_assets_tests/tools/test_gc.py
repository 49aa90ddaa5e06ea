"""What `gc` frees, and above all what it must not."""

import json
import os
import shutil
import subprocess
import sys
import time
from itertools import count

import pytest
import torch

from hs_assets.conversations.catalog import snapshot_path
from hs_assets.conversations.ingest import ingest
from hs_assets.engines.torch.capture import TorchForward
from hs_assets.registry.releases import Pointer
from hs_assets.registry.versions import get_or_create_version
from hs_assets.stages.table import stage_named
from hs_assets.stages.worker import Worker
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.leases import LAPSE_SECONDS, Lease, lease
from hs_assets.store.paths import KNOWN_FILE_NAME
from hs_assets.store.store import Store
from hs_assets.tools.gc import Garbage
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.tools.store_listing import store_layout, take_inventory
from hs_assets.tools.verify import verify
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.project import Project
from hs_assets_tests.support.stores import (
    captured,
    collect,
    collect_until_killed,
    contents,
    flip,
    live_states,
    text_of,
    writers,
)
from hs_assets_tests.support.tiny import sums


def commit(artifact):
    with Writer(artifact) as writer:
        writer.write("data.json", b"data")
        writer.commit()
    return artifact


def age(file, seconds):
    os.utime(file, (time.time() - seconds,) * 2)


@pytest.mark.slow
def test_removed_rows_leave_the_store_with_no_model_and_nothing_is_computed_again(project, cli, monkeypatch):
    rows = [row | {"id": f"<{n}>", "question": f"{row['question']} Secret{n}x"} for n, row in enumerate(sums(0, 24))]
    project.data(rows)
    project.recipe(
        dataset={"max_lost": 1},
        answers={"regenerate": True, "max_tokens": 4},
        evaluation={"serve": False},
        release={"samples": 2},
    )
    project.run()
    gone = {2, 5, *range(8, 16)}
    project.data([row for n, row in enumerate(rows) if n not in gone])
    project.run()
    states, before, stored = live_states(project.pipeline()), project.status(), contents(project.store)
    inventory = take_inventory(Store())
    assert inventory.foreign == [] and set(os.listdir(project.store)) <= set(store_layout().folders)
    names = {file.rpartition("/")[2] for files in inventory.artifacts.values() for file in files}
    assert {name for name in names if not KNOWN_FILE_NAME.fullmatch(name)} == {"manifest.json"}

    assert "Add --delete" in cli("gc")[1]
    assert contents(project.store) == stored
    with monkeypatch.context() as patch:
        patch.delattr(TorchForward, "load")
        found = json.loads(cli("gc", "--delete", "--json")[1])
    assert [compaction["rows"] for compaction in found["compactions"]] == [2]
    text = text_of(project)
    assert {n for n in range(24) if f"Secret{n}x" not in text and f"<{n}>" not in text} == gone
    parts = sum(file.stat().st_size for file in project.store.rglob("part-*"))
    assert parts < 0.62 * sum(len(data) for name, data in stored.items() if "/part-" in name)
    torch.testing.assert_close(live_states(project.pipeline()), states, rtol=0, atol=0)
    assert "Nothing to free" in cli("gc")[1]
    assert cli("verify", "demo.yaml")[0] == 0

    after = {path: writer for path, writer in writers(project).items() if not path.startswith("reports/")}
    project.run()
    assert {path: writer for path, writer in writers(project).items() if not path.startswith("reports/")} == after
    assert (project.status()["rows"], len(project.status()["drafts"])) == (before["rows"], len(before["drafts"]))


def test_rows_that_come_back_or_a_stage_that_is_lost_after_compaction_give_the_same_rows(project):
    project.data(sums(0, 16))
    project.recipe(dataset={"max_lost": 1}, states={"codec": "int8"})
    whole = live_states(captured(project))
    project.data(sums(1, 8))
    captured(project)
    collect()
    for stage in ("conversations", "tokens", "states"):
        shutil.rmtree(project.store / stage)
        assert live_states(captured(project)).keys() == {f"sum-{n}" for n in range(1, 8)}
    project.data(sums(0, 16))
    torch.testing.assert_close(live_states(captured(project)), whole, rtol=0, atol=0.25)


def test_old_settings_go_but_not_those_of_a_recipe_that_is_out_of_reach(project, cli, tmp_path):
    project.data(sums(0, 8))
    far = Project(tmp_path / "volume", project.target)
    far.data(sums(0, 12))
    far.recipe("far")
    project.recipe()
    shared, _ = captured(project).folder("states"), captured(far, "far")
    project.recipe(states={"codec": "bf16"})
    old = captured(project).folder("states")
    project.recipe(states={"codec": "int8"})
    captured(project)
    before = writers(project)

    (far.folder / "far.yaml").write_text("target: [")
    assert [item.path.rpartition("/")[0] for item in Garbage(Store()).items] == [old]
    far.folder.rename(tmp_path / "unmounted")
    assert "far.yaml or its target cannot be read" in cli("gc", "--delete")[1]
    assert writers(project) == {path: writer for path, writer in before.items() if not path.startswith(old)}
    assert not (project.store / old).exists()

    assert "does not name exactly one" in cli("gc", "--delete", "--forget", "near")[2]
    assert cli("gc", "--delete", "--forget", "far")[0] == 0
    assert not (project.store / shared).exists()
    assert [project.count(stage) for stage in ("conversations", "tokens", "states")] == [1, 1, 1]
    assert len(live_states(project.pipeline())) == 8


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_killed_gc_leaves_no_new_damage_and_the_next_one_finishes(project, tmp_path_factory, monkeypatch, is_damaged):
    project.data(sums(0, 16))
    project.recipe(dataset={"limit": 16})
    retired = snapshot_path(*captured(project).sources)
    project.data(sums(0, 7))
    project.recipe(dataset={"max_lost": 1})
    captured(project)
    if is_damaged:
        flip(project.store / retired)
    before = shutil.copytree(project.store, tmp_path_factory.mktemp("before") / "store")

    for deletions in count(1):
        shutil.rmtree(project.store)
        shutil.copytree(before, project.store)
        if not collect_until_killed(deletions, monkeypatch):
            break
        Garbage(Store())  # this raises if a damaged record has lost its copy
        assert verify(project.pipeline(), Progress())[0].keys() <= ({retired} if is_damaged else set())
        collect()
        assert not Garbage(Store()).bytes
    assert deletions > 10 and not (project.store / retired).exists()


def test_what_is_in_doubt_is_kept(project):
    project.data(sums(0, 16))
    project.recipe()
    project.recipe("few", dataset={"limit": 4})
    captured(project), captured(project, "few")
    before = writers(project)

    def is_all_kept():
        collect()
        return writers(project) == before

    assert is_all_kept()  # rows past one recipe's limit are another's
    (project.folder / "data.jsonl").rename(project.folder / "renamed.jsonl")
    project.recipe(dataset={"path": "renamed.jsonl"})
    record_gc_root(project.pipeline())
    assert is_all_kept()  # by a run that was killed before it read the new name
    for folder in ("recipes", "datasets"):
        Store().delete(folder)
        assert is_all_kept()


def test_files_that_we_did_not_write_stay_wherever_they_lie(project, tmp_path):
    project.data(sums(0, 8))
    project.recipe(states={"codec": "bf16"})
    pipeline = captured(project)
    old = pipeline.artifact("states", pipeline.inputs().chunks[0].digest)
    project.recipe()
    captured(project)
    names = [
        "notes.txt",
        "states/mine/a.safetensors",
        f"{old.path}/backup/part-00000.safetensors",
        "drafts/best/a.json",
    ]
    names += [f"{old.folder()}/mine.json", "trials/mine/notes.txt", f"states/{'0' * 20}/{'1' * 20}/manifest.json"]
    for name in names:
        (file := project.store / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
        age(file, 1e7)
    outside = commit(Artifact(Store(tmp_path / "outside"), "chunk"))
    (project.store / pipeline.folder("states") / ("2" * 20)).symlink_to(outside.store.url("chunk"))
    assert [item.path for _ in range(2) for item in collect().items] == [old.path]
    assert all((project.store / name).read_text() == "mine" for name in names)
    assert outside.read("data.json") == b"data" and not old.committed()


WRITE = """
import sys
from hs_assets.store.artifacts import Artifact, Writer
from hs_assets.store.store import Store
with Writer(Artifact(Store(), sys.argv[1])) as writer:
    writer.write("part-00000.safetensors", b"states")
    print(flush=True)
    sys.stdin.readline()
"""


def test_a_writers_files_stay_while_it_lives_here_or_on_another_machine(project):
    path, pipes = f"states/{'0' * 20}/{'1' * 20}", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITE, path], **pipes) as writer:
        writer.stdout.readline()
        for file in project.store.rglob("*"):
            age(file, 1e7)
        assert (collect().items, collect().busy) == ([], True)
        writer.kill()
    (ours,) = (project.store / "leases").iterdir()
    with lease(Store()):
        assert not ours.exists() and not os.path.exists(Lease(ours.name).lock_file)
    (remote := ours.with_name(ours.name[:8] + "0" * 8 + ".work")).touch()
    assert collect().items == []
    age(remote, LAPSE_SECONDS + 1)
    assert [item.path for item in collect().items] == [path]
    assert contents(project.store) == {}


def test_rows_stay_while_a_run_is_at_work_and_a_run_waits_for_gc(project, monkeypatch):
    project.data(sums(0, 8))
    project.recipe()
    pipeline = captured(project)
    project.data(sums(1, 8))
    ingest(*pipeline.sources, pipeline.store, Progress())
    with lease(pipeline.store):
        assert collect().compactions == []
    (other := project.store / "leases" / ("0" * 16 + ".gc")).touch()
    with pytest.raises(UserError, match="Another `hs-assets gc`"):
        collect()
    monkeypatch.setattr(time, "sleep", lambda _: other.unlink())
    with lease(pipeline.store):
        assert not other.exists()
    assert [compaction.rows for compaction in collect().compactions] == [{0}]


def test_released_drafts_stay_for_rollbacks_though_the_recipe_is_gone(project):
    project.data(sums(0, 8))
    project.recipe()
    pipeline = project.tokenize()
    store, asked, paths = pipeline.store, pipeline.inputs(), []
    for seed in range(10):
        inputs = asked.model_copy(update={"settings": asked.settings.model_copy(update={"seed": seed})})
        name = get_or_create_version(store, "demo", inputs).name
        paths.append(commit(inputs.draft(store)).path if seed < 9 else None)
        checkpoint = commit(Artifact(store, f"checkpoints/{inputs.fingerprint}/000000001"))
        if seed < 5:
            pointer = Pointer(released=name, version=name, earlier=[f"v{n + 1:04d}" for n in range(seed)])
            store.publish(f"releases/demo/{seed + 1:06d}.json", pointer)
    (project.folder / "demo.yaml").unlink()
    (project.store / paths[4] / "manifest.json").unlink()
    collect()
    assert [n for n, path in enumerate(paths[:9]) if contents(project.store / path)] == [2, 3, 4, 7, 8]
    assert store.names("checkpoints") == [checkpoint.path.split("/")[1]]


def test_temporary_files_go_after_a_week_or_at_once_if_they_may_hold_rows_and_unfinished_answers_stay(project):
    chunk = f"answers/{'0' * 20}/{'1' * 20}"
    stale = [f"trials/demo/tokens/{'0' * 20}/{'1' * 20}/manifest.json", "meetings/job/0.json"]
    stale += [f"rehearsals/{'a' * 32}/conversations/rehearsal/manifest.json", f"{chunk}/manifest.json.{'b' * 32}.tmp"]
    for name in [*stale, saved := f"{chunk}/saved/{'c' * 32}.json"]:
        Store().touch(name)
    with lease(Store()):
        assert collect().items == []
    collect()
    assert sorted(contents(project.store)) == [saved, "meetings/job/0.json"]
    for file in project.store.rglob("*"):
        age(file, 8 * 24 * 3600)
    collect()
    assert list(contents(project.store)) == [saved]


class Stopping(Progress):
    def __init__(self):
        self.steps = 0

    def advance(self, amount, note=""):
        if (steps := self.steps + 1) == 3:
            raise KeyboardInterrupt
        self.steps = steps


def test_training_resumes_across_a_compaction_but_not_on_other_samples(project):
    project.data(sums(0, 16))
    project.recipe(draft={"epochs": 1, "batch_tokens": 100, "checkpoint_seconds": 0})
    captured(project)
    project.data(sums(2, 16))
    pipeline = captured(project)
    inputs = pipeline.inputs()
    unbroken = Worker().draft(pipeline, inputs)

    def resumed_after(change):
        pipeline.store.delete("drafts")
        with pytest.raises(KeyboardInterrupt):
            Worker(Stopping()).draft(pipeline, inputs)
        change()
        return Worker().draft(pipeline, inputs)

    resumed = resumed_after(collect)
    assert resumed.facts["resumed_tokens"] and resumed.files == unbroken.files
    shard = pipeline.artifact("states", inputs.chunks[0].digest)
    remove_rows = stage_named("states").remove_rows
    assert not resumed_after(lambda: remove_rows(shard, {4, 5})).facts["resumed_tokens"]  # as if they had not fitted
