"""A folder of logs: its files, `where`, `window`, `redact`, and reading only what has changed."""

import gzip
import json
import os
import random
import shutil
from datetime import UTC, datetime

import pytest

from hs_assets.conversations import ingest as ingesting
from hs_assets.conversations import reading
from hs_assets.conversations.chunks import conversations_artifact, read_conversations
from hs_assets.conversations.redaction import Redactor
from hs_assets.conversations.where import NOT_WANTED
from hs_assets.conversations.window import TOO_OLD, record_time
from hs_assets.store.store import Store
from hs_assets.tools.gc_roots import record_gc_root
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.containers import save
from hs_assets_tests.support.reading import assistant, ids, jsonl, lines, read, source, user
from hs_assets_tests.support.stores import collect, text_of

START = 1_750_000_000
DAY = 86_400
SECRET = "ada@example.org"
EMAIL = r"[\w.]+@[\w.]+\w"


def response(text):
    return {"choices": [{"finish_reason": "stop", "message": assistant(text)}]}


def call(number, day=None, model="big", **fields):
    request = {"model": model, "messages": [user(f"Question {number}?")]}
    time = {} if day is None else {"timestamp": START + day * DAY + number}
    return {"id": str(number), "request": request, "response": response(f"Answer {number}."), **time, **fields}


def batch_request(custom_id, question):
    return {"custom_id": custom_id, "body": {"model": "big", "messages": [user(question)]}}


def batch_result(custom_id, answer):
    return {"custom_id": custom_id, "response": {"status_code": 200, "body": response(answer)}}


def texts(rows):
    return sorted(tuple(message["content"] for message in row.messages) for row in rows)


class Folder:
    """A folder of logs with a store beside it. `opened` holds the files that the last ingest opened."""

    def __init__(self, parent, monkeypatch):
        self.path = parent / "logs"
        self.store = Store(parent / "store")
        self.opened = []
        open_file = reading._open
        monkeypatch.setattr(reading, "_open", lambda fs, path: self.opened.append(path) or open_file(fs, path))

    def write(self, name, rows):
        return jsonl(self.path, rows, name)

    def ingest(self, **settings):
        """Return the rows that the new snapshot lists."""
        self.opened.clear()
        self.snapshot = ingesting.ingest(source(self.path, chunk_rows=4, **settings), self.store, Progress())
        self.opened[:] = sorted(os.path.relpath(path, self.path) for path in self.opened)
        return [
            row
            for chunk in self.snapshot.chunks
            for number, row in enumerate(read_conversations(conversations_artifact(self.store, chunk.digest)))
            if number not in chunk.absent
        ]

    def ids(self, **settings):
        return sorted(int(row.id) for row in self.ingest(**settings))


@pytest.fixture
def logs(tmp_path, monkeypatch):
    return Folder(tmp_path, monkeypatch)


def test_text_logs_and_files_without_a_suffix_are_read_and_other_lines_are_no_fault(tmp_path):
    names = ["a.log", "a.log.1", "a.log.2.gz", "b.log.20250131-101500.gz", "c.jsonl.gz.1", "d.out", "e-1", "f.gz"]
    for number, name in enumerate(names):
        noise = ["[INFO] started", "{'loss': 1.5}", {"level": "info", "port": 80}] if ".log" in name else []
        text = lines([*noise, call(number)]).encode()
        save(tmp_path, name, gzip.compress(text) if ".gz" in name else text)
    save(tmp_path, "g.log", "\0" * 100 + lines([{"log": json.dumps(call(8)) + "\n", "stream": "stdout"}]))
    save(tmp_path, "a.out", b"\x7fELF\x02\x01\x01\0\0")
    save(tmp_path, "Makefile", "all:\n")
    rows, stats = read(tmp_path)
    assert [row.id for row in rows] == list("012345678")
    assert (stats.dropped, stats.unread_files) == ({"not a model call": 12}, 2)


def test_a_log_whose_columns_are_not_known_still_gets_advice(tmp_path):
    with pytest.raises(UserError, match="cannot tell the turns"):
        read(jsonl(tmp_path, [{"asked": "How deep?", "said": "Four metres."}], "a.log"))


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"model": "big"}, "02"),
        ({"request.model": ["big-2", "small"]}, "13"),
        ({"Model": "big*"}, "023"),
        ({"model": "big*", "status": 200}, "03"),
        ({"tags": "eu"}, "1"),
        ({"tags": {"not": "eu"}}, "023"),
        ({"consent": [True, None]}, "012"),
    ],
)
def test_where_keeps_rows_by_fields_at_any_depth(tmp_path, where, kept):
    as_text = call(2, consent="True")
    as_text["request"] = json.dumps(as_text["request"])
    rows = [call(0, status=200.0), call(1, model="small", tags=["us", "eu"]), as_text]
    found, stats = read(jsonl(tmp_path, [*rows, call(3, model="big-2", status="200", consent=False)]), where=where)
    assert ("".join(row.id for row in found), stats.dropped) == (kept, {NOT_WANTED: 4 - len(kept)})


@pytest.mark.parametrize(
    ("where", "message"),
    [({"modle": "big"}, "column 'modle'"), ({"usr": {"not": "a"}}, "column 'usr'"), ({"model": "x"}, "d.where")],
)
def test_a_where_that_cannot_be_meant_is_an_error(tmp_path, where, message):
    with pytest.raises(UserError, match=message):
        read(jsonl(tmp_path, [call(0)]), where=where)


def test_what_a_user_wrote_is_no_field(tmp_path):
    rows = [{"id": "a", "prompt": '{"model": "big"}'}, {"id": "b", "prompt": "Hi", "meta": {"model": "big"}}]
    assert ids(jsonl(tmp_path, rows), where={"model": "big"}) == ["b"]


@pytest.mark.parametrize(
    "fields",
    [
        {"timestamp": "2025-06-15T15:06:40Z"},
        {"asctime": "2025-06-15 15:06:40,000"},
        {"startTime": "2025-06-15T17:06:40+02:00"},
        {"time": 0.53, "response": {"created": START}},
        {"ts": START * 1000},
        {"startTimeUnixNano": str(START * 10**9)},
        {"created_at": datetime.fromtimestamp(START, UTC)},
        {"timestamp": "2999-01-01", "created": str(START)},
    ],
)
def test_a_time_is_found_in_any_usual_form(fields):
    assert record_time(fields) == START


@pytest.mark.parametrize(
    ("window", "kept"), [(2, [1, 3]), ("36 hours", [1, 2, 3]), ("1w", [0, 1, 2, 3]), (9, [0, 1, 2, 3])]
)
def test_a_window_keeps_the_newest_rows_wherever_they_lie(logs, window, kept):
    logs.write("a.jsonl", [call(0, day=0), call(1, day=5)])
    os.utime(logs.write("b.jsonl", [call(2), call(3)]), (START, START + 4 * DAY))
    assert logs.ids(window=window) == sorted(map(int, ids(logs.path, window=window))) == kept
    assert logs.snapshot.account.dropped.get(TOO_OLD, 0) == 4 - len(kept)
    assert sum(chunk.rows for chunk in logs.snapshot.chunks) == len(kept)


@pytest.mark.parametrize("window", ["1d", "30d", 4, 1000])
def test_rotation_is_no_loss_and_reads_only_the_new_file(logs, window):
    logs.write("chat.log", [call(number, day=0) for number in range(3)])
    for day in range(1, 4):
        logs.ingest(window=window)
        (logs.path / "chat.log").replace(logs.path / "chat.log.1")
        logs.write("chat.log", [call(3 * day + number, day) for number in range(3)])
        assert logs.ids(window=window)[-3:] == [3 * day, 3 * day + 1, 3 * day + 2]
        assert logs.opened == ["chat.log"]


@pytest.mark.parametrize("lost", ["b", "b/1.jsonl a/1.jsonl"])
def test_a_lost_volume_is_refused_in_a_window_too(logs, lost):
    for number, name in enumerate(["a/0.jsonl", "b/0.jsonl", "a/1.jsonl", "b/1.jsonl"]):
        logs.write(name, [call(number, day=number // 2)])
    logs.ingest(window="7d")
    for path in map(logs.path.joinpath, lost.split()):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(UserError, match="lost 2 of its 4 rows"):
        logs.ingest(window="7d")


def test_rows_that_another_release_read_differently_are_no_loss(logs, monkeypatch):
    logs.write("a.jsonl", map(call, range(4)))
    logs.ingest()
    monkeypatch.setattr(ingesting, "reader_hash", lambda: "another")
    logs.write("a.jsonl", [call(4)])
    with pytest.raises(UserError, match="lost 3 of its 4 rows"):
        logs.ingest()
    logs.write("a.jsonl", map(call, range(4, 8)))
    assert logs.ids() == [4, 5, 6, 7]


def test_a_file_that_is_rotated_while_the_folder_is_read_is_not_mistaken_for_another(logs, monkeypatch):
    def rotate(*_):
        monkeypatch.setattr(Progress, "start", lambda *_: None)
        file.rename(logs.path / "chat.log.1")
        logs.write("chat.log", [call(2)])

    file = logs.write("chat.log", [call(1)])
    monkeypatch.setattr(Progress, "start", rotate)  # it is called after the listing
    assert logs.ids() == [2]
    assert logs.ids() == [1, 2]


def test_a_file_that_is_rewritten_with_its_old_size_and_time_is_read(logs):
    file = logs.write("a.jsonl", [call(1)])
    logs.ingest()
    before = file.stat()
    os.utime(logs.write("a.jsonl", [call(2)]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert logs.ids(max_lost=1) == [2]


@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, 6), (3, "2d")])
def test_after_any_changes_an_ingest_gives_what_reading_everything_gives(logs, seed, window):
    rng = random.Random(seed)
    settings = {"window": window, "max_lost": 1, "max_dropped": 1}
    logs.write("first.jsonl", [call(99, day=2)])

    def random_row():
        number = rng.randrange(12)
        halves = [batch_request(f"b{number % 4}", f"Q{number % 4}"), batch_result(f"b{number % 4}", f"A{number % 4}")]
        dated = [half | {"created": START + number % 4 * DAY} for half in halves]
        return rng.choice([call(number, number % 5), call(number, number % 5), "broken", *dated])

    for _ in range(14):
        name, other = (f"{rng.choice('ab')}/{rng.randrange(3)}.jsonl" for _ in range(2))
        change = rng.choice(["write", "write", "write", "delete", "rename", "lose a chunk"])
        if change == "write" or not (logs.path / name).exists():
            logs.write(name, [random_row() for _ in range(rng.randrange(5))])
        elif change == "delete":
            (logs.path / name).unlink()
        elif change == "rename":
            os.renames(logs.path / name, logs.path / other)
        else:
            logs.store.delete(f"conversations/{rng.choice(logs.snapshot.chunks).digest}")
        rows, stats = read(logs.path, **settings)
        assert texts(logs.ingest(**settings)) == texts(rows)
        assert (logs.snapshot.account.read, logs.snapshot.account.dropped) == (stats.read, stats.dropped)


def test_a_batchs_results_may_come_later_and_only_its_requests_are_read_again(logs):
    for batch in "xy":
        logs.write(f"in/{batch}.jsonl", [batch_request(batch, f"{batch}?")])
    logs.write("out/x.jsonl", [batch_result("x", "x!")])
    assert texts(logs.ingest()) == [("x?", "x!"), ("y?",)]
    logs.write("out/y.jsonl", [batch_result("y", "y!")])
    assert texts(logs.ingest()) == [("x?", "x!"), ("y?", "y!")]
    assert logs.opened == ["in/y.jsonl", "out/y.jsonl"]


def test_an_id_that_batches_share_is_joined_within_a_folder_and_never_guessed(tmp_path):
    for folder, batch in ("ax", "by", "cv", "cw"):
        jsonl(tmp_path, [batch_request("request-1", f"{batch}?")], f"{folder}/{batch}-in.jsonl")
        jsonl(tmp_path, [batch_result("request-1", f"{batch}!")], f"{folder}/{batch}-out.jsonl")
    rows, stats = read(tmp_path, max_dropped=1)
    assert (texts(rows), stats.dropped) == ([("x?", "x!"), ("y?", "y!")], {"id of several calls": 4})


def test_overlapping_matches_are_blanked_whole():
    assert Redactor(["abc", "cdef", "x*"]).text("1 abcdef 2 abc") == "1 [redacted] 2 [redacted]"


def test_what_is_redacted_is_in_no_file_of_the_store(logs):
    deltas = [
        {"choices": [{"delta": {"content": part}, "finish_reason": end}]}
        for part, end in zip(SECRET.split("@"), [None, "stop"], strict=True)
    ]
    deltas[0]["choices"][0]["delta"]["content"] += "@"
    tool_call = {
        "type": "function",
        "function": {"name": "mail", "arguments": json.dumps({SECRET: [SECRET, 12345678]})},
    }
    rows = [
        call(0, id=SECRET, category=SECRET) | {"response": deltas},
        {
            "messages": [user(f"I am {SECRET}."), assistant("Hi", reasoning_content=SECRET, tool_calls=[tool_call])],
            "tools": [{"type": "function", "function": {"name": "mail", "description": SECRET}}],
        },
        {"messages": [user("Ids?"), assistant("Yes", token_ids=[7, 8])]},
        {"messages": "x" * 27 + " " + SECRET},  # an example would cut it short
        {"input_ids": [5, 6], "loss_mask": [0, 1]},
    ]
    logs.write(f"{SECRET}/a.jsonl", [*rows, rows[0]])
    save(logs.path, f"{SECRET}/b.xlsx", "x")
    logs.write("plain.jsonl", map(call, range(1, 4)))
    stored = logs.ingest(redact=[EMAIL, r"\d{8}"])
    assert ("Question 0?", "[redacted]") in texts(stored)
    assert logs.snapshot.account.dropped["tokens cannot be redacted"] == 1
    records = "".join(file.read_text() for file in logs.path.parent.glob("store/**/*.json"))
    for text in ("ada@", "example.org", "12345678", "token_ids"):
        assert text not in repr(stored) + records


def test_gc_erases_what_rotation_the_window_and_a_new_pattern_have_removed(project):
    def store_text(**settings):
        project.recipe(dataset={"path": "logs", "window": "1d", **settings})
        record_gc_root(project.tokenize())
        collect()
        return text_of(project)

    project.data([call(0, day=0), {"messages": "a bad row"}], "logs/0.jsonl")
    project.data([call(1, day=0), call(2, day=1), {"messages": SECRET}, {"prompt": SECRET}], "logs/1.jsonl")
    project.data([call(3, day=0.5)], "logs/2.jsonl")
    assert all(text in store_text() for text in ("a bad row", "Question 3", SECRET))
    (project.folder / "logs/0.jsonl").unlink()
    project.data([call(4, day=1.75)], "logs/3.jsonl")
    text = store_text()
    assert "Question 2" in text and "a bad row" not in text and "Question 3" not in text
    assert SECRET not in store_text(redact=EMAIL)


def test_a_run_takes_all_the_keys(project):
    project.data([call(0, day=0), call(1, day=2), call(2, day=2, model="small")])
    project.recipe(dataset={"where": {"model": ["big"]}, "window": "1d", "redact": [EMAIL]})
    project.run(until="conversations")
    assert project.status()["rows"]["dropped"] == {NOT_WANTED: 1, TOO_OLD: 1}


def test_a_redacted_dataset_takes_over_no_chunk_that_holds_the_text(logs):
    logs.write("a.jsonl", [*map(call, range(7)), {"prompt": SECRET}])
    logs.ingest()
    clean, unredacted = logs.snapshot.chunks
    logs.ingest(redact=EMAIL)
    digests = [chunk.digest for chunk in logs.snapshot.chunks]
    assert clean.digest in digests and unredacted.digest not in digests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": "7 fortnights"}, "an age such as"),
        ({"window": 0}, "an age such as"),
        ({"window": 5, "limit": 5}, "Remove one"),
        ({"redact": "(a"}, "invalid regular expression"),
        ({"redact": [["0-9"]]}, "single quotes"),
        ({"where": {"request": {"model": "big"}}}, "with dots"),
    ],
)
def test_a_mistake_in_these_keys_names_its_fix(project, settings, message):
    project.recipe(dataset=settings)
    with pytest.raises(UserError, match=message):
        project.pipeline()


SPAN = {"spanId": "s", "type": "GENERATION", "input": "Q", "output": "A"}
RESOURCE = {"attributes": [{"key": "service.name", "value": {"stringValue": "evals"}}]}


@pytest.mark.parametrize(
    ("record", "field", "value"),
    [
        (SPAN | {"tags": '["eu", "evals"]'}, "tags", "evals"),
        (SPAN | {"rating": "1.0"}, "rating", 1),
        (SPAN | {"metadata.team": "evals"}, "team", "evals"),
        (SPAN | {"attributes": {"gen_ai.request.model": "small"}}, "model", "small"),
        ({"tags": ["evals"], "observations": [SPAN]}, "tags", "evals"),
        ({"resourceSpans": [{"resource": RESOURCE, "scopeSpans": [{"spans": [SPAN]}]}]}, "service.name", "evals"),
    ],
)
def test_where_finds_a_value_however_it_was_exported(tmp_path, record, field, value):
    file = jsonl(tmp_path, [record, {"id": "kept", "prompt": "Q2", field: "other"}])
    assert ids(file, where={field: {"not": value}}) == ["kept"]


def test_an_escape_in_json_hides_nothing_from_redaction(tmp_path):
    result = json.dumps({"to": "Zoë", "log": "é\nsk-12345\n"})
    [row], _ = read(jsonl(tmp_path, [{"prompt": result}]), redact=["Zoë", r"\bsk-\d+"])
    assert json.loads(row.messages[0]["content"]) == {"to": "[redacted]", "log": "é\n[redacted]\n"}
