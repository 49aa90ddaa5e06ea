import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hs_assets.conversations import catalog, row_index
from hs_assets.conversations import ingest as ingesting
from hs_assets.conversations.chunks import conversations_artifact, read_conversations
from hs_assets.conversations.source import Source
from hs_assets.recipe.data import DatasetSettings
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError
from hs_assets.utils.progress import Progress
from hs_assets_tests.support.tiny import sums


def ingest(folder, rows, name="rows.jsonl", **settings):
    if rows is not None:
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = Source("d", DatasetSettings(path=name, **{"chunk_rows": 4} | settings), str(folder / name))
    return ingesting.ingest(source, Store(folder / "store"), Progress())


def ids(folder, snapshot):
    return sorted(
        row.id
        for chunk in snapshot.chunks
        for number, row in enumerate(read_conversations(conversations_artifact(Store(folder / "store"), chunk.digest)))
        if number not in chunk.absent
    )


@given(st.lists(st.lists(st.integers(0, 20), min_size=1, unique=True), min_size=2, max_size=4))
def test_after_any_history_the_snapshot_is_the_source_and_no_row_is_stored_twice(history):
    with tempfile.TemporaryDirectory() as name:
        folder, everything = Path(name), sums(0, 21)
        for numbers in history:
            snapshot = ingest(folder, [everything[n] for n in numbers], max_lost=1)
            assert ids(folder, snapshot) == sorted(f"sum-{n}" for n in numbers)
        manifests = folder.glob("store/conversations/*/manifest.json")
        assert sum(json.loads(file.read_text())["facts"]["rows"] for file in manifests) == len(set().union(*history))


def test_appending_reordering_and_renaming_keep_the_chunks(tmp_path):
    first = ingest(tmp_path, sums(0, 6)).chunks
    grown = ingest(tmp_path, sums(0, 11)).chunks
    assert grown[:2] == first
    assert [chunk.rows for chunk in grown] == [4, 2, 4, 1]
    assert ingest(tmp_path, sums(0, 11)[::-1]).chunks == grown
    assert ingest(tmp_path, sums(0, 11), "renamed.jsonl").chunks == grown


def test_raising_the_limit_appends_and_lowering_it_filters(tmp_path):
    small = ingest(tmp_path, sums(0, 20), limit=6)
    assert ingest(tmp_path, None, limit=12).chunks[:2] == small.chunks
    assert ids(tmp_path, ingest(tmp_path, None, limit=3)) == ["sum-0", "sum-1", "sum-2"]


def test_a_lower_limit_moves_its_rows_out_of_a_large_chunk_that_is_yet_to_be_computed(tmp_path):
    def sizes(limit, rows=None):
        snapshot = ingest(tmp_path, rows, limit=limit, chunk_rows=20)
        return [(chunk.rows, len(chunk.absent)) for chunk in snapshot.chunks]

    assert sizes(20, sums(0, 20)) == [(20, 0)]
    assert sizes(10) == [(20, 10)]
    assert sizes(8) == [(8, 0)]
    assert sizes(3) == [(3, 0)]
    assert sizes(8, sums(0, 7)) == [(8, 1)]  # the rows that moved are not taken for lost
    assert sizes(20, sums(0, 20)) == [(20, 0)]


@pytest.mark.parametrize("keep", [True, False])
def test_a_change_of_limit_keeps_the_chunks_that_are_computed(project, keep):
    def computed(limit):
        project.recipe(dataset={"limit": limit, "chunk_rows": 20}, states={"keep": keep})
        inputs = project.capture().inputs() if keep else project.tokenize().version().inputs
        return sorted((chunk.rows, len(chunk.absent)) for chunk in inputs.chunks)

    project.data(sums(0, 20))
    project.recipe(dataset={"chunk_rows": 20}, states={"keep": keep})
    project.tokenize()
    assert [computed(limit) for limit in (8, 2, 12)] == [[(8, 0)], [(8, 6)], [(4, 0), (8, 0)]]


def test_a_large_loss_stops_ingest_and_changes_nothing(tmp_path):
    before = ingest(tmp_path, sums(0, 12))
    with pytest.raises(UserError, match=r"lost 8 of its 12 rows.*datasets\.d\.max_lost: 1"):
        ingest(tmp_path, sums(8, 14))
    assert len(list(tmp_path.glob("store/conversations/*"))) == 3
    assert ingest(tmp_path, sums(0, 12)).chunks == before.chunks


def test_a_chunk_closes_early_at_the_cap_on_its_text(tmp_path, monkeypatch):
    monkeypatch.setattr(row_index, "MAX_CHUNK_CHARACTERS", 1000)
    rows = [{"question": str(n), "answer": "a" * 600} for n in range(5)]
    assert [chunk.rows for chunk in ingest(tmp_path, rows).chunks] == [2, 2, 1]


def test_an_unchanged_source_is_not_read_again(tmp_path, monkeypatch):
    before = ingest(tmp_path, sums(0, 6))
    monkeypatch.delattr(Source, "reader")
    assert ingest(tmp_path, None) == before


def test_a_deleted_chunk_is_sealed_again(tmp_path):
    before = ingest(tmp_path, sums(0, 8))
    Store(tmp_path / "store").delete(f"conversations/{before.chunks[0].digest}")
    after = ingest(tmp_path, None)
    assert {chunk.digest for chunk in after.chunks} == {chunk.digest for chunk in before.chunks}


def test_tokenized_rows_come_back_from_their_chunk(tmp_path):
    rows = [{"id": "t", "input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, *sums(0, 1)]
    [chunk] = ingest(tmp_path, rows).chunks
    tokens, text = read_conversations(conversations_artifact(Store(tmp_path / "store"), chunk.digest))
    assert (tokens.id, tokens.messages, tokens.input_ids, tokens.loss_mask) == ("t", [], [5, 6, 7], [0, 1, 1])
    assert (text.input_ids, len(text.messages)) == (None, 2)


def test_a_file_that_was_edited_reordered_and_renamed_keeps_its_chunks(tmp_path):
    ingest(tmp_path, sums(0, 12))
    rows = [*sums(1, 6), *sums(7, 12), *sums(20, 21)]
    before = ingest(tmp_path, rows).chunks
    renamed = ingest(tmp_path, rows[::-1], "renamed.jsonl").chunks
    assert sorted((c.digest, c.absent) for c in renamed) == sorted((c.digest, c.absent) for c in before)
    assert ingest(tmp_path, rows, "renamed.jsonl").chunks == renamed


def test_lost_chunks_come_back_as_they_were_though_the_source_has_changed(tmp_path):
    ingest(tmp_path, sums(0, 6))
    before = ingest(tmp_path, sums(0, 11)).chunks
    Store(tmp_path / "store").delete("conversations")
    after = ingest(tmp_path, sums(1, 11)[::-1])
    assert [(c.key, c.digest, c.absent) for c in after.chunks] == [
        (c.key, c.digest, [] if int(c.key) else [0]) for c in before
    ]
    assert ids(tmp_path, ingest(tmp_path, sums(0, 11))) == sorted(f"sum-{n}" for n in range(11))


def test_a_lost_chunk_is_not_cut_down_to_one_recipes_limit(tmp_path):
    whole = ingest(tmp_path, sums(0, 8))
    Store(tmp_path / "store").delete("conversations")
    assert ids(tmp_path, ingest(tmp_path, None, limit=6)) == [f"sum-{n}" for n in range(6)]
    assert ingest(tmp_path, None).chunks == whole.chunks
    assert len(ids(tmp_path, whole)) == 8


def test_rows_that_were_struck_off_never_get_their_old_chunks_holes(tmp_path):
    [old] = ingest(tmp_path, sums(0, 4)).chunks
    catalog.delete_rows(Store(tmp_path / "store"), old.digest, {0, 1, 2, 3})
    [new] = ingest(tmp_path, sums(0, 4), "other.jsonl").chunks
    assert (new.digest != old.digest, new.absent) == (True, [])
