"""No row is lost or invented without a count."""

import gzip
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.conversations.conversation import DropStats
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.containers import save, table
from hs_assets_tests.support.reading import ids, jsonl, lines, read, source, user
from hs_assets_tests.support.tiny import sums


def pairs(rows):
    return [tuple(message["content"] for message in row.messages) for row in rows]


def long_table(letter):
    """More text than is read ahead."""
    return "question,answer\n" + "".join(f"{n}{letter * 3000},{letter * 3000}\n" for n in range(100))


def read_during(path, change, **settings):
    """Read a path, and call `change` after its first row."""
    rows = source(path, **settings).conversations(DropStats())
    first = next(rows)
    change()
    return [first, *rows]


@pytest.mark.parametrize("limit", [None, 60])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_file_that_is_overwritten_while_it_is_read_is_refused(tmp_path, name, limit):
    def content(letter):
        return gzip.compress(long_table(letter).encode(), 0) if name.endswith(".gz") else long_table(letter)

    file = save(tmp_path, name, content("a"))
    with pytest.raises(UserError, match=f"{name} was written to while it was read"):
        read_during(file, lambda: save(tmp_path, name, content("b")), limit=limit)


def test_a_remote_file_that_is_replaced_while_it_is_read_is_refused(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    MemoryFileSystem().pipe("/a.csv", long_table("a").encode())
    with pytest.raises(UserError, match="was written to while it was read"):
        read_during("memory://a.csv", lambda: MemoryFileSystem().pipe("/a.csv", long_table("bb").encode()))


def test_a_file_may_grow_or_be_renamed_over_while_it_is_read(tmp_path):
    def append(text):
        with file.open("a") as stream:
            stream.write(text)

    file = save(tmp_path, "a.csv", long_table("a"))
    assert pairs(read_during(file, lambda: append("late,row\n")))[100:] == [("late", "row")]
    before = read(file)[0]
    assert read_during(file, lambda: os.replace(save(tmp_path, ".new", long_table("b")), file)) == before
    with pytest.raises(UserError, match="was written to while it was read"):
        read_during(file, lambda: append("half,a li"))


@given(
    st.lists(st.tuples(*[st.sampled_from(["{}", '"{}', '{}"', '"{}"', 'a "{}" b', '{} ""'])] * 2), max_size=6),
    st.sampled_from("\t|"),
)
def test_each_line_of_a_table_without_quoting_is_a_row_or_is_counted(forms, delimiter):
    rows = [(question.format(f"q{n}"), answer.format(f"a{n}")) for n, (question, answer) in enumerate(forms)]
    rows.insert(0, ("first", "row"))
    text = lines(map(delimiter.join, [("question", "answer"), *rows]))
    with tempfile.TemporaryDirectory() as folder:
        found, account = read(save(Path(folder), "a.tsv", text), max_dropped=1)
    assert account.read == len(rows)
    unquoted = {tuple(cell.replace('"', "") for cell in row) for row in rows}
    assert {tuple(cell.replace('"', "") for cell in row) for row in pairs(found)} <= unquoted


def test_a_quote_that_may_be_text_costs_its_lines_and_says_so(tmp_path):
    text = 'question\tanswer\na\tb\n"Hi\tc\nd\te\nA nail of 5"\tf\n'
    with pytest.raises(UserError, match=r"3 of the 4 rows.*quote on line 3 may be text.*ends on line 5"):
        read(save(tmp_path, "a.tsv", text))


def test_a_table_that_shows_its_quoting_keeps_cells_that_look_like_rows(tmp_path):
    rows = [{"question": "a", "answer": "name\nx\ty"}, {"question": "b", "answer": "two\nlines"}]
    assert pairs(read(save(tmp_path, "a.tsv", table("\t", rows)))[0]) == [tuple(row.values()) for row in rows]


def test_a_prompt_that_equals_the_header_is_counted(tmp_path):
    rows, account = read(save(tmp_path, "a.csv", "prompt\nOne\nPrompt\nSix\n"))
    assert (pairs(rows), account.dropped) == ([("One",), ("Six",)], {"same as the header": 1})
    assert "a.csv, line 3" in account.examples["same as the header"][0]


def test_rows_above_a_row_that_looks_like_a_better_header_are_counted(tmp_path):
    account = read(save(tmp_path, "a.csv", "question,label\nOne,x\ninput,output\nSix,y\nTen,z\n"))[1]
    assert (account.kept, account.dropped) == (2, {"malformed CSV": 1})


def test_rotated_logs_are_read(tmp_path):
    names = ["chat.jsonl", "chat.jsonl-20250131", "chat.jsonl.1", "chat.jsonl.2.gz", "chat.jsonl.2025-01-31_23"]
    for number, name in enumerate(names):
        text = lines(sums(number, number + 1)).encode()
        save(tmp_path, name, gzip.compress(text) if name.endswith(".gz") else text)
    assert ids(tmp_path) == [f"sum-{number}" for number in range(5)]


def test_files_that_are_not_read_are_counted_in_a_folder_and_in_an_archive(tmp_path):
    folder = jsonl(tmp_path, sums(0, 1), "in/a.jsonl").parent
    for name in ("README.md", "LICENSE", "_SUCCESS", ".DS_Store", "config.json"):
        save(folder, name, "")
    before = source(folder).signature()
    assert read(folder)[1].unread_files == 0
    for name in ("b.xlsx", "chat.jsonl.bak", "part-00000"):
        save(folder, name, "x")
    assert source(folder).signature() != before
    for path in (folder, shutil.make_archive(str(tmp_path / "out"), "zip", folder)):
        account = read(path)[1]
        assert (account.kept, account.unread_files) == (1, 3)
        assert "b.xlsx" in account.explain_unread()


def test_a_run_and_its_status_name_the_files_that_were_not_read(project, cli, caplog):
    jsonl(project.folder, sums(0, 2), "logs/a.jsonl")
    save(project.folder, "logs/b.xlsx", "x")
    project.recipe(dataset={"path": "logs"})
    assert "b.xlsx" in cli("show", "demo.yaml", "conversations")[1]
    project.tokenize()
    assert "b.xlsx" in caplog.text
    assert project.status()["rows"]["unread_files"] == 1


def test_labels_hold_no_control_characters(tmp_path):
    rows = [
        {"id": "a\x1b[2J", "category": "red\x1b[31m\n\u202etext", "question": "a\x1b"},
        {"question": "b"},
        {"messages": [{"role": "\x1b[2J", "content": "c"}]},
    ]
    jsonl(tmp_path, rows, "folder\x07/a.jsonl")
    (first, second), account = read(tmp_path)
    assert (first.id, first.category, second.category) == (r"a\x1b[2J", r"red\x1b[31m \u202etext", r"folder\x07")
    assert first.messages == [user("a\x1b")]
    assert account.explain().isprintable()
