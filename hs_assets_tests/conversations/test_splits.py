"""Folders that `datasets` writes or reads, and the hub's protocol on a server of our own."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pytest

from hs_assets.conversations.readers.splits import METADATA_FILES
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.hub import serving
from hs_assets_tests.support.reading import ids, jsonl, lines, read, source
from hs_assets_tests.support.tiny import ROOT, sums

CARD = """---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: main/a-*}
  - {split: held, path: [main/b.jsonl]}
- config_name: other
  data_dir: other
---
"""
LAYOUTS = {
    "card": ["main/a-1.jsonl", "main/a-2.jsonl", "main/b.jsonl", "other/train.jsonl", "other/test.jsonl"],
    "shards": [f"data/{split}-0000{n}-of-00002.jsonl" for split in ("train", "test_sft") for n in (0, 1)],
    "folders": ["train/a.jsonl", "train/test.jsonl", "dev/a.jsonl"],
    "files": ["my_train.jsonl", "eval1.jsonl", "contest.jsonl"],
    "with a config": ["train/a.jsonl", "train/config.json", "test/a.jsonl"],
}


def lay_out(folder, layout):
    for number, name in enumerate(LAYOUTS[layout]):
        jsonl(folder, sums(number, number + 1), name)
    if layout == "card":
        (folder / "README.md").write_text(CARD)
    return folder


@pytest.fixture
def datasets(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


@pytest.mark.parametrize(("layout", "config"), [*((layout, None) for layout in LAYOUTS), ("card", "other")])
def test_each_split_has_the_rows_that_datasets_gives_it(tmp_path, datasets, layout, config):
    folder = lay_out(tmp_path / "set", layout)
    theirs = datasets.load_dataset(str(folder), config, cache_dir=str(tmp_path / "cache"))
    assert len(theirs) == 2
    for split, rows in theirs.items():
        assert ids(folder, config=config, split=str(split)) == list(rows["id"])


@pytest.mark.parametrize(("layout", "count"), [("card", 2), ("shards", 2), ("folders", 3), ("files", 3)])
def test_a_folder_that_declares_splits_gives_train_and_any_other_gives_all(tmp_path, layout, count):
    assert sorted(ids(lay_out(tmp_path, layout))) == [f"sum-{n}" for n in range(count)]


def test_a_split_is_found_in_any_letter_case(tmp_path):
    jsonl(tmp_path, sums(0, 1), "Train.jsonl")
    jsonl(tmp_path, sums(1, 2), "TEST.jsonl")
    assert (ids(tmp_path, split="train"), ids(tmp_path, split="test")) == (["sum-0"], ["sum-1"])


def test_a_split_of_any_name_is_found_by_that_word(tmp_path):
    for number, name in enumerate(["a_held.jsonl", "train.jsonl", "upheld.jsonl"]):
        jsonl(tmp_path, sums(number, number + 1), name)
    assert ids(tmp_path, split="held") == ["sum-0"]
    jsonl(tmp_path, sums(3, 4), "test/train.jsonl")  # the names of folders now decide
    with pytest.raises(UserError, match="it has no split 'train'"):
        read(tmp_path, split="train")


STRAYS = ["stats.json", "data/stats.json", "train/a.json", "test/a.json", "data/a-b-00000-of-00001.json", "a.eval"]


@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("folder", ["", "data/"])
def test_a_stray_file_among_shards_changes_no_split_and_is_counted(tmp_path, folder, stray):
    jsonl(tmp_path, sums(0, 1), f"{folder}train-00000-of-00001.jsonl")
    jsonl(tmp_path, sums(1, 2), f"{folder}test-00000-of-00001.jsonl")
    jsonl(tmp_path, sums(2, 3), stray)
    rows, stats = read(tmp_path)
    assert ([row.id for row in rows], stats.unread_examples) == (["sum-0"], [str(tmp_path / stray)])
    assert ids(tmp_path, split="test") == ["sum-1"]


def test_datasets_too_leaves_out_a_stray_file_beside_shards(tmp_path, datasets):
    folder = lay_out(tmp_path / "set", "shards")
    jsonl(folder, sums(8, 9), "stats.json")
    theirs = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "cache"))
    assert ids(folder) == list(theirs["id"]) == ["sum-0", "sum-1"]


def test_shards_are_read_whole_unless_their_names_are_splits(tmp_path):
    for number, name in enumerate(["logs/monday", "logs/tuesday", "set/train_sft", "set/test_sft"]):
        jsonl(tmp_path, sums(number, number + 1), f"{name}-00000-of-00001.jsonl")
    assert ids(tmp_path / "logs") == ["sum-0", "sum-1"]
    with pytest.raises(UserError, match="it has the splits test_sft, train_sft"):
        read(tmp_path / "set")
    assert ids(tmp_path / "set", split="train_sft") == ["sum-2"]


def test_a_test_split_is_the_default_only_if_it_is_all_there_is(tmp_path):
    jsonl(tmp_path, sums(0, 1), "test/a.jsonl")
    assert ids(tmp_path, config="default") == ["sum-0"]
    jsonl(tmp_path, sums(1, 2), "train.jsonl")
    with pytest.raises(UserError, match=r"its only split is 'test', but it also holds files such as train\.jsonl"):
        read(tmp_path, config="default")


@pytest.mark.parametrize("pattern", ["../outside.jsonl", "{}/outside.jsonl", "file://{}/*.jsonl", "zip://*::{}/a.zip"])
def test_a_readme_cannot_name_files_outside_its_folder(tmp_path, pattern):
    jsonl(tmp_path, sums(0, 1), "outside.jsonl")
    folder = jsonl(tmp_path, sums(1, 2), "set/inside.jsonl").parent
    configs = [{"config_name": "default", "data_files": [pattern.format(tmp_path), "inside.jsonl"]}]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert ids(folder) == ["sum-1"]


def test_the_metadata_files_are_those_that_datasets_ignores(datasets):
    assert {*METADATA_FILES, "README.md"} == set(datasets.data_files.FILES_TO_IGNORE)


def test_a_file_or_a_folder_of_logs_is_read_without_importing_datasets(tmp_path):
    for number, name in enumerate(["part-00000-of-00002.jsonl", "part-00001-of-00002.jsonl", "a/test.jsonl"]):
        file = jsonl(tmp_path, sums(number, number + 1), name)
    (tmp_path / "README.md").write_text("Logs")
    program = (
        "import sys; from hs_assets_tests.support.reading import ids; "
        "print(*(len(ids(path)) for path in sys.argv[1:]), 'datasets' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, tmp_path, file], cwd=ROOT, text=True) == "3 1 False\n"
    )


def test_saved_datasets(tmp_path, datasets):
    train, test = (datasets.Dataset.from_list(rows) for rows in (sums(0, 3), sums(3, 4)))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"answer": "cached"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert ids(tmp_path) == ids(tmp_path / "train") == ["sum-0", "sum-1", "sum-2"]
    assert ids(tmp_path, split="test") == ["sum-3"]
    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(UserError, match=r"data-00000-of-00001\.arrow of its saved dataset is missing"):
        read(tmp_path)


def test_fields_that_datasets_stores_as_json(tmp_path, datasets):
    parts = [{"type": "text", "text": "A"}]
    rows = [{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": parts}]}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(tmp_path / "set")
    assert read(tmp_path / "set")[0] == read(jsonl(tmp_path, rows))[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": "trian"}, "Did you mean 'train'"),
        ({"config": "x"}, "no config 'x'. Choose from: main, other"),
        ({"revision": "v1"}, "`revision` is for a path that starts with hf://"),
    ],
)
def test_a_wrong_choice_is_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        read(lay_out(tmp_path, "card"), **settings)


OLD, NEW = "a" * 40, "b" * 40
COMMITS = {
    OLD: {"train.jsonl": lines(sums(0, 1)), "test.jsonl": lines(sums(5, 6))},
    NEW: {"train.jsonl": lines(sums(0, 2)), "test.jsonl": lines(sums(5, 6))},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.paths.append(path)
        prefix, _, rest = path.partition("/datasets/owner/name")
        _, action, revision, name = [*rest.split("/"), "", "", ""][:4]
        commit = self.server.branches.get(revision or "main", revision)
        if prefix not in ("", "/api") or commit not in COMMITS:
            return self.send_error(404)
        if code := self.server.refusals.get(action):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            return self.end_headers()
        if action == "resolve":
            body = COMMITS[commit][name]
        elif action == "tree":
            body = json.dumps(
                [{"type": "file", "path": p, "size": len(t), "oid": p} for p, t in COMMITS[commit].items()]
            )
        else:
            body = json.dumps({"id": "owner/name", "sha": commit})
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with serving(Hub, tmp_path) as server:
        server.branches, server.paths, server.refusals = {"main": OLD, "v1": OLD}, [], {}
        yield server


def test_a_hub_dataset_follows_its_commit(hub):
    path = "hf://datasets/owner/name"
    before = source(path).signature()
    assert hub.paths == ["/api/datasets/owner/name"]
    assert ids(path) == ["sum-0"]
    hub.branches["main"] = NEW
    assert source(path).signature() != before == source(path, revision="v1").signature()
    assert ids(path) == ["sum-0", "sum-1"]
    assert ids(path, revision="v1") == ids(f"{path}@v1") == ids(path, revision=OLD) == ["sum-0"]
    assert ids(path, split="test") == ["sum-5"]
    with pytest.raises(UserError, match="owner/name cannot be fetched from the hub"):
        read(path, revision="v2")


@pytest.mark.parametrize(
    ("refusals", "message"),
    [({"resolve": "GatedRepo"}, "is gated.*HF_TOKEN"), ({"revision": "RepoNotFound"}, "if it is private.*HF_TOKEN")],
)
def test_a_refusal_of_the_hub_says_how_to_log_in(hub, refusals, message):
    hub.refusals = refusals
    with pytest.raises(UserError, match=message):
        read("hf://datasets/owner/name", revision=OLD)
