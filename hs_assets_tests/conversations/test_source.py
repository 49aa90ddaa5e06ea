import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hs_assets.conversations.conversation import Account
from hs_assets.conversations.source import Source
from hs_assets.errors import UserError
from hs_assets.recipe import DatasetSettings
from hs_assets_tests.tiny import sums

MESSAGES = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Ici."}]
SHAPES = {
    "messages": {"messages": MESSAGES},
    "sharegpt": {"conversations": [{"from": "human", "value": "Où?"}, {"from": "gpt", "value": "Ici."}]},
    "pair": {"question": "Où?", "answer": "Ici."},
    "capitals": {"Question ": "Où?", "ANSWER": "Ici."},
}
CONTAINERS = {
    "a.jsonl": lambda file, row: file.write_text(json.dumps(row)),
    "windows.JSONL": lambda file, row: file.write_text(f"\r\n{json.dumps(row)}\r\n\r\n", "utf-8-sig"),
    "a.json": lambda file, row: file.write_text(json.dumps([row], indent=2), "utf-8-sig"),
    "lines.json": lambda file, row: file.write_text(json.dumps(row)),
    "indented.jsonl": lambda file, row: file.write_text(json.dumps(row, indent=2)),
    "a.parquet": lambda file, row: pq.write_table(pa.Table.from_pylist([row]), file),
}


def read(path, **settings):
    account = Account()
    return list(Source("d", DatasetSettings(path=str(path), **settings), str(path)).conversations(account)), account


def jsonl(tmp_path, rows, name="rows.jsonl"):
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    file.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return file


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_shape_in_every_container(tmp_path, shape, name):
    CONTAINERS[name](tmp_path / name, SHAPES[shape])
    assert [row.messages for row in read(tmp_path / name)[0]] == [MESSAGES]


def test_ids_are_taken_as_they_are(tmp_path):
    ids = [{"conversation_id": "c", "uuid": "u", "id": "i"}, {"uuid": "../u", "id": "i"}, {"id": 0}, {"id": 0}, {}]
    rows, _ = read(jsonl(tmp_path, [{"question": f"q{n}", "answer": "a", **own} for n, own in enumerate(ids)]))
    assert [row.id for row in rows] == ["c", "../u", "0", "0", rows[4].key]


def test_every_row_is_accounted_for(tmp_path):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    bad = {
        "not JSON": '{"question": "cut',
        "not an object": "7",
        "duplicate": {**SHAPES["sharegpt"], "id": "another"},
        "no answer": {"question": None, "answer": None},
        "no user turn": {"messages": MESSAGES[1:]},
        "unknown role": {"messages": [{"role": "narrator", "content": "x"}]},
        "unknown columns": {"text": "x"},
        "content that is not text": {"messages": [image, MESSAGES[1]]},
        "not UTF-8": {"question": "\ud800", "answer": "a"},
        "nested too deeply": '{"a":' * 100_000,
    }
    rows, account = read(jsonl(tmp_path, [SHAPES["pair"], *bad.values(), *sums(0, 20)]))
    assert (len(rows), account.kept, account.read) == (21, 21, 31)
    assert account.dropped == dict.fromkeys(bad, 1)
    assert "rows.jsonl, line 2" in account.examples["not JSON"][0]


def test_folders_and_globs_are_read_in_name_order_up_to_the_limit(tmp_path):
    jsonl(tmp_path, sums(2, 5), "b.jsonl")
    jsonl(tmp_path, sums(0, 2), "a.jsonl")
    jsonl(tmp_path, sums(7, 9), ".ipynb_checkpoints/a.jsonl")
    (tmp_path / "README.md").write_text("notes")
    for path in (tmp_path, tmp_path / "*.jsonl"):
        assert [row.id for row in read(path, limit=4)[0]] == ["sum-0", "sum-1", "sum-2", "sum-3"]


def test_columns_settle_an_unknown_shape(tmp_path):
    file = jsonl(tmp_path, [{"Ask": "Où?", "Best Reply": "Ici."}])
    with pytest.raises(UserError, match=r"rows\.jsonl.*Ask, Best Reply.*columns: \{user"):
        read(file)
    assert read(file, columns={"user": "ask", "assistant": "Best Reply"})[0][0].messages == MESSAGES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.json", b'[{"question": "q", "answer": "a"}, {"que', "after row 1"),
        ("wide.jsonl", '{"question": "q"}'.encode("utf-16"), "UTF-8"),
        ("false.parquet", b"not parquet", "Cannot read"),
        ("empty.jsonl", b"\n", "it is empty"),
        ("notes.docx", b"x", "Save it as one of"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as raised:
        read(tmp_path / name)
    assert name in str(raised.value)
