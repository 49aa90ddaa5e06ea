import os
import re
from dataclasses import replace

import pytest
import yaml

from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.readers.files import MissingDataset
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.reading import assistant, ids, jsonl, read, source, user
from hs_assets_tests.support.tiny import sums


def test_ids_are_taken_as_they_are(tmp_path):
    given = [{"conversation_id": "c", "uuid": "u", "id": "i"}, {"uuid": "../u", "id": "i"}, {"id": 0}, {"id": 0.0}, {}]
    rows, _ = read(jsonl(tmp_path, [{"question": f"q{n}", "answer": "a", **fields} for n, fields in enumerate(given)]))
    assert [row.id for row in rows] == ["c", "../u", "0", "0", rows[4].key]


def test_every_row_is_accounted_for(tmp_path):
    deep = {}
    for _ in range(70):
        deep = {"a": deep}
    bad = {
        "not JSON": '{"question": "cut',
        "not an object": "7",
        "duplicate": {"messages": [user("Q"), assistant("A")], "id": "another", "category": "other"},
        "no user turn": {"question": None, "answer": None},
        "unknown role": {"messages": [{"role": "narrator", "content": "x"}]},
        "unknown columns": {"text": "x"},
        "image, audio or video": {"question": "q", "image": "a.png"},
        "not UTF-8": {"question": "\ud800", "answer": "a"},
        "nested too deeply": {"question": "q", "tools": [{"name": "f", "parameters": deep}]},
    }
    rows, account = read(jsonl(tmp_path, [{"question": "Q", "answer": "A"}, *bad.values(), *sums(0, 20)]))
    assert (len(rows), account.kept, account.read) == (21, 21, 30)
    assert account.dropped == dict.fromkeys(bad, 1)
    assert "rows.jsonl, line 2" in account.examples["not JSON"][0]


def test_mostly_bad_is_an_error_and_mostly_repeated_is_not(tmp_path):
    with pytest.raises(UserError, match=r"3 of the 5 rows.*not JSON: 3, such as .*line 3"):
        read(jsonl(tmp_path, [*sums(0, 2), "x", "y", "z"]))
    assert read(jsonl(tmp_path, [*sums(0, 1) * 9, "x", "y"]))[1].dropped == {"duplicate": 8, "not JSON": 2}


def test_each_instance_of_an_instruction_is_a_row(tmp_path):
    instances = [{"input": "", "output": "A"}, {"input": "I", "output": "B"}]
    rows, account = read(jsonl(tmp_path, [{"instruction": "Q", "instances": instances}]))
    assert [row.messages for row in rows] == [[user("Q"), assistant("A")], [user("Q\n\nI"), assistant("B")]]
    assert account.read == 2


def test_folders_and_globs_are_read_in_name_order_up_to_the_limit(tmp_path):
    folder = tmp_path / ".cache"
    jsonl(folder, sums(2, 5), "b/test.jsonl")
    jsonl(folder, sums(7, 9), "a/.ipynb_checkpoints/a.jsonl")
    (folder / "a/train.jsonl").symlink_to(jsonl(tmp_path, sums(0, 2)))
    (folder / "README.md").write_text("notes")
    for path in (folder, folder / "*/*.jsonl", folder / "**/*.jsonl", folder / "[ab]"):
        assert ids(path, limit=4) == ["sum-0", "sum-1", "sum-2", "sum-3"]


def test_linked_folders_are_followed_once(tmp_path):
    jsonl(tmp_path, sums(0, 2), "volume/a.jsonl")
    (tmp_path / "drop").mkdir()
    (tmp_path / "drop/linked").symlink_to(tmp_path / "volume")
    (tmp_path / "volume/back").symlink_to(tmp_path / "drop")
    assert read(tmp_path / "drop")[1].read == 2


def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path, monkeypatch):
    def scandir(path, scan=os.scandir):
        if path.endswith(("locked", "lost+found", ".git")):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    for number, folder in enumerate(("open", "lost+found", ".git")):
        jsonl(tmp_path, sums(number, number + 1), f"{folder}/a.jsonl")
    monkeypatch.setattr(os, "scandir", scandir)
    assert ids(tmp_path) == ["sum-0"]
    (tmp_path / "open/locked").mkdir()
    with pytest.raises(UserError, match=r"Permission denied.*open/locked"):
        read(tmp_path)


def test_a_category_comes_from_a_column_or_else_the_subfolder(tmp_path):
    jsonl(tmp_path, [{"prompt": "a", "Category": "maths"}, {"prompt": "b"}], "support/rows.jsonl")
    jsonl(tmp_path, [{"prompt": "c"}], "top.jsonl")
    assert [row.category for row in read(tmp_path)[0]] == ["maths", "support", None]


@pytest.mark.parametrize(
    "row",
    [
        {"n": 1, "Ask: what?": "Q", "Best Reply": "A"},
        {"Type": "x", "Question": "Q", "Best Answer": "A", "Incorrect Answers": "B"},
        {"log": [user("Q"), assistant("A")]},
    ],
)
def test_the_message_lists_the_columns_and_its_line_works(tmp_path, row):
    file = jsonl(tmp_path, [row])
    with pytest.raises(UserError, match=r"rows\.jsonl.*" + re.escape(", ".join(row))) as raised:
        read(file)
    line = yaml.safe_load(str(raised.value).split("`")[1])
    assert read(file, **line)[0][0].messages == [user("Q"), assistant("A")]


def test_a_misspelt_column_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"cannot find .*anser.*\(id, question, answer\)"):
        read(jsonl(tmp_path, sums(0, 2)), columns={"user": "question", "assistant": "anser"})


def test_a_missing_path_has_an_error_type_and_messages_name_the_sources_key(tmp_path):
    with pytest.raises(MissingDataset, match=r"^Dataset 'd': .* does not exist"):
        read(tmp_path / "absent")
    prompts = replace(source(jsonl(tmp_path, [*sums(0, 1), "x", "y"])), key="evaluation.prompts")
    with pytest.raises(UserError, match=r"^evaluation\.prompts: 2 of the 3 .* evaluation\.prompts\.max_dropped: 1"):
        list(prompts.conversations(DropStats()))


def test_the_id_follows_what_chooses_the_rows():
    choices = [{}, {"config": "x"}, {"split": "x"}, {"revision": "x"}, {"columns": {"user": "x"}}]
    assert len({source("hf://datasets/a/b", **choice).id for choice in choices}) == len(choices)
    assert source("a", limit=3, weight=2).id == source("./a/").id


def test_only_a_folder_of_mostly_pt_files_is_a_dump(tmp_path):
    rows = jsonl(tmp_path, sums(0, 1))
    (tmp_path / "a.pt").touch()
    assert (source(tmp_path).is_dump(), source(tmp_path).files()[1]) == (False, [str(rows)])
    (tmp_path / "b.pt").touch()
    assert source(tmp_path).is_dump()
    assert source(tmp_path).files()[1] == [str(tmp_path / name) for name in ("a.pt", "b.pt")]
