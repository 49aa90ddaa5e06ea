import bz2
import gzip
import io
import json
import lzma
import shutil
import tempfile
from datetime import datetime
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather

from hs_assets.conversations.conversation import MAX_ROW_SIZE
from hs_assets.conversations.readers import arrow
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.containers import ROWS, save, table
from hs_assets_tests.support.reading import assistant, ids, jsonl, lines, read, user
from hs_assets_tests.support.tiny import sums

EXPECTED = [(row["id"], [user(row["question"]), assistant(row["answer"])]) for row in ROWS]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def written(write, **options):
    sink = io.BytesIO()
    write(pa.table(COLUMNS), sink, **options)
    return sink.getvalue()


FILES = {
    "a.jsonl": lines(ROWS),
    "windows.JSONL": "\ufeff\r\n" + lines(ROWS).replace("\n", "\r\n\r\n"),
    "joined.jsonl": json.dumps(ROWS[0]) + "\ufeff" + lines(ROWS[1:]),
    "commas.jsonl": lines(ROWS).replace("\n", ",\n"),
    "batches.jsonl": lines([ROWS[:1], ROWS[1:]]),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json": lines(ROWS),
    "array.json": json.dumps([row | {"score": float("nan")} for row in ROWS]),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n]", ",\n]"),
    "wrapped.json": json.dumps({"authors": [{"name": "x"}], "data": ROWS, "count": 2}, indent=1),
    "by-id.json": json.dumps({row["id"]: row for row in ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "excel.csv": "\ufeffsep=;\r\n" + (table(";") + ";;\n").replace("\n", "\r\n"),
    "titled.csv": "Questions,,\nExported, 1 May,\n,,\n" + table(),
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "turned.csv": table(rows=ROWS[:1]) + table(rows=[{key.title(): ROWS[1][key] for key in reversed(ROWS[1])}]),
    "a.parquet.zst": pa.compress(written(pq.write_table), "zstd", asbytes=True),
    "a.parquet": written(pq.write_table),
    "a.parquet.gzip": written(pq.write_table, compression="gzip"),
    "packed.parquet.gz": gzip.compress(written(pq.write_table)),
    "a.feather": written(feather.write_feather),
    "a.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pa.compress(lines(ROWS).encode(), "zstd", asbytes=True),
    "a.jsonl.lz4": pa.compress(lines(ROWS).encode(), "lz4", asbytes=True),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_rows(tmp_path, name):
    rows, account = read(save(tmp_path, name, FILES[name]))
    assert [(row.id, row.messages) for row in rows] == EXPECTED
    assert account.read == 2


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_every_member_of_an_archive_is_read(tmp_path, kind):
    jsonl(tmp_path, ROWS[:1], "in/a.jsonl")
    jsonl(tmp_path, sums(0, 1), "in/__MACOSX/a.jsonl")
    save(tmp_path, "in/b.csv", table(rows=ROWS[1:]))
    archive = Path(shutil.make_archive(str(tmp_path / "out"), kind, tmp_path / "in"))
    packed = save(tmp_path, archive.name + ".zst", pa.compress(archive.read_bytes(), "zstd", asbytes=True))
    assert ids(archive) == ["007", "2"]
    assert kind == "gztar" or ids(packed) == ["007", "2"]


@given(
    st.lists(st.text(' \n\t,;"\\[]{}é', max_size=6).map("x{}".format), min_size=1, max_size=5, unique=True),
    st.sampled_from([",", ";", "\t", None, 0, 2]),
)
def test_text_comes_back_as_it_was_written(texts, layout):
    rows = [{"question": text, "answer": text[::-1]} for text in texts]
    name, content = (
        ("a.csv", table(layout, rows)) if isinstance(layout, str) else ("a.json", json.dumps(rows, indent=layout))
    )
    with tempfile.TemporaryDirectory() as folder:
        found = read(save(Path(folder), name, content))[0]
    assert [row.messages for row in found] == [[user(text), assistant(text[::-1])] for text in texts]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("place", [0, 2])
def test_bad_json_rows_do_not_stop_the_others(tmp_path, name, place):
    bad = {
        "not JSON": b'{"question": "he said "]" twice", "answer": None}'.replace(b"]", b"no"),
        "not UTF-8": b'{"question": "caf\xe9"}',
        "nested too deeply": b'{"question": "q", "x": ' + b"[" * 5000 + b"]" * 5000 + b"}",
        "over 16 MiB": b'{"question": "' + b"a" * (MAX_ROW_SIZE + 9) + b'\\"}"}',
    }
    good = [json.dumps(row).encode() for row in sums(0, 5)]
    items = [*good[:place], *bad.values(), *good[place:]]
    rows, account = read(save(tmp_path, name, b"\n".join(items) if name == "a.jsonl" else b"[%b]" % b",\n".join(items)))
    assert [row.id for row in rows] == [f"sum-{n}" for n in range(5)]
    assert account.dropped == dict.fromkeys(bad, 1)
    assert f"{name}, line {place + 2}" in account.examples["not UTF-8"][0]


def test_an_array_longer_than_the_buffer(tmp_path):
    rows = [{"id": n, "question": f'{n}\\"é' * 2000, "answer": True} for n in range(60)]
    assert ids(save(tmp_path, "a.json", json.dumps(rows, indent=1))) == [str(n) for n in range(60)]


def test_bad_csv_rows_are_counted_by_line(tmp_path):
    good = b"".join(b"q%d, a\n" % n for n in range(6))
    content = b"question, answer\n" + good + b'too, many, cells\ncaf\xe9, a\nTotal: 8\n"open, a\nswallowed, a\n'
    rows, account = read(save(tmp_path, "a.csv", content))
    assert [row.messages for row in rows] == [[user(f"q{n}"), assistant("a")] for n in range(6)]
    assert account.dropped == {"malformed CSV": 4, "not UTF-8": 1}
    assert "a.csv, line 8" in account.examples["malformed CSV"][0]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.tsv", 'prompt\tid\n"Hi" she said\t1\n', ['"Hi" she said']),
        ("a.csv", "prompt\nOne, two\nSix\n", ["One, two", "Six"]),
        ("a.csv", "prompt\nOne\ninput, output\nSix\n", ["One", "input, output", "Six"]),
        ("a.csv", "My list\n\nprompt\nOne, two\nSix\n", ["One, two", "Six"]),
        ("a.csv", "sep=,\nprompt\nOne\n", ["One"]),
        ("a.csv", "```csv\nprompt\nOne\nSix\n```\n", ["One", "Six"]),
        ("a.csv", "Sure:\n\n```\nprompt\nOne\nTwo\n```\n\nMore:\n```\nprompt\nSix\n```", ["One", "Two", "Six"]),
        ("a.csv", '```csv\nid,prompt\n1,"Run\n```\nls\n```"\n```\n', ["Run\n```\nls\n```"]),
        ("a.csv", "Questions\n\nprompt\nOne\nSix\n", ["One", "Six"]),
        ("a.csv", "Questions\nprompt,notes\nOne,x\nSix,y\n", ["One", "Six"]),
        ("a.csv", "Questions\nid,prompt,notes\n1,One\n2,Six,,\n", ["One", "Six"]),
    ],
)
def test_tables_typed_by_hand(tmp_path, name, content, prompts):
    assert [row.messages[0]["content"] for row in read(save(tmp_path, name, content))[0]] == prompts


def test_the_padding_of_a_table_changes_no_row(tmp_path):
    def row(name, properties):
        tool = {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
        call = {"type": "function", "function": {"name": name, "arguments": dict.fromkeys(properties, "x")}}
        return {"messages": [user("Q"), assistant("", tool_calls=[call])], "tools": [tool]}

    rows = [row("f", {"z": {"type": "string"}}), row("g", {"a": {"type": "string", "default": "x"}}), *sums(0, 1)]
    padded = pa.Table.from_struct_array(pa.array(rows))
    pq.write_table(padded, tmp_path / "a.parquet")
    files = (jsonl(tmp_path, rows), tmp_path / "a.parquet", jsonl(tmp_path, padded.to_pylist(), "exported.jsonl"))
    first, *others = ([row.key for row in read(file)[0]] for file in files)
    assert others == [first, first]


def test_times_in_nanoseconds_need_no_pandas():
    time = pa.timestamp("ns", "UTC")
    turns = pa.array([[{"role": "user", "at": 1_001}]], pa.list_(pa.struct({"role": pa.string(), "at": time})))
    [[turn]] = arrow._values(turns)
    assert (type(turn["at"]), turn["at"].microsecond, turn["role"]) == (datetime, 1, "user")


def test_a_remote_parquet_file_is_fetched_once(monkeypatch):
    sink, fetched, random = io.BytesIO(), [], Random(0)
    texts = {name: [random.randbytes(2000).hex() for _ in range(1500)] for name in ("question", "answer")}
    pq.write_table(pa.table(texts), sink, compression="none", use_dictionary=False, write_batch_size=16)
    data = sink.getvalue()

    class Remote(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data[start:end]))
            return data[start:end]

    monkeypatch.setattr(MemoryFileSystem, "info", lambda *_: {"type": "file", "size": len(data)})
    monkeypatch.setattr(MemoryFileSystem, "isfile", lambda *_: True)
    monkeypatch.setattr(MemoryFileSystem, "_open", lambda *given, **options: Remote(*given, **options))
    assert read("memory://a.parquet")[1].kept == 1500
    assert sum(fetched) < 1.5 * len(data)


def test_bad_parquet_rows_do_not_stop_the_others(tmp_path):
    questions = pa.array([b"a", b"\xff", b"b", b"x" * (MAX_ROW_SIZE + 1), b"c"]).view(pa.string())
    pq.write_table(pa.table({"question": questions}), tmp_path / "a.parquet")
    rows, account = read(tmp_path / "a.parquet")
    assert [row.messages for row in rows] == [[user(text)] for text in "abc"]
    assert account.dropped == {"not UTF-8": 1, "over 16 MiB": 1}


@pytest.mark.parametrize("kind", [pa.dictionary(pa.int32(), pa.string()), pa.string_view()])
def test_a_row_is_not_charged_for_the_buffers_that_it_shares(tmp_path, kind):
    questions = pa.array(["a", "x" * (MAX_ROW_SIZE + 1), "a text too long to lie inline"], kind)
    feather.write_feather(pa.table({"question": questions}), tmp_path / "a.arrow")
    account = read(tmp_path / "a.arrow")[1]
    assert (account.kept, account.dropped) == (2, {"over 16 MiB": 1})


UNREADABLE = {
    "cut.json": (json.dumps(ROWS)[:-9], "starts on line 1 is not JSON"),
    "open.json": (json.dumps(ROWS)[:-1], "ends after row 2"),
    "two.json": (json.dumps({"train": ROWS, "test": ROWS}), "both 'train' and 'test'"),
    "wide.jsonl": (lines(ROWS).encode("utf-16"), "save it as UTF-8"),
    "wide.csv": (table().encode("utf-16"), "save it as UTF-8"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "'answer' twice"),
    "cut.jsonl.gz": (FILES["a.jsonl.gz"][:-9], "cannot read"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "false.parquet": ("not parquet", "cannot read"),
    "empty.jsonl": ("\n", "it is empty"),
    "empty.csv": ("", "it is empty"),
    "notes.xlsx": ("x", "Save it as one of"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_named(tmp_path, name):
    content, message = UNREADABLE[name]
    with pytest.raises(UserError, match=message) as raised:
        read(save(tmp_path, name, content))
    assert name in str(raised.value)
