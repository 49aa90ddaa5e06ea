"""Small files that stand for gigabytes are refused, in a process that has a real cap on its memory and CPU time."""

import bz2
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from hs_assets.conversations.readers.arrow_sizes import row_sizes
from hs_assets.conversations.readers.expansion import ExpansionLimit
from hs_assets.conversations.readers.parquet import parquet_batches
from hs_assets_tests.support.reading import jsonl, read
from hs_assets_tests.support.tiny import ROOT, sums

CAPPED = """
import json, resource, sys
from hs_assets.utils.errors import UserError
from hs_assets.recipe import load_recipe
from hs_assets_tests.support.reading import read
import pyarrow

pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # the default one reserves a gigabyte of addresses at once
with open("/proc/self/statm") as sizes:
    cap = int(sizes.read().split()[0]) * resource.getpagesize() + (768 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
outcomes = {}
for path in sys.argv[1:]:
    try:
        outcomes[path] = str(load_recipe(path) if path.endswith(".yaml") else read(path)[1])[:200]
    except UserError as error:
        outcomes[path] = str(error)
print(json.dumps(outcomes))
"""

ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40))
RECIPES = {
    "key.yaml": (ALIASES + "*a11 : 1", "a key is a list or a mapping"),
    "value.yaml": (ALIASES + "target: *a11", "its aliases expand"),
    "merge.yaml": (MERGES, "its aliases expand"),
    "text.yaml": (f"a: &a {'x' * 50_000}\nb: &b [{'*a,' * 200}]\ntarget: [{'*b,' * 200}]", "its aliases expand"),
    "loop.yaml": (f"a: &a [{'*a,' * 2000}]", "its aliases expand"),
}


def repeated(count, size=1 << 20):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * size])


def one_list(items):
    return pa.ListArray.from_arrays([0, len(items)], items)


def parquet(column):
    # Without Arrow's schema, the file reads as plain strings.
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    return lambda file: pq.write_table(pa.table({"question": column()}), file, **options)


def arrow(column):
    return lambda file: feather.write_feather(pa.table({"question": column()}), file, "zstd", chunksize=1 << 30)


UNPACKS, OVER, REPEATS = "unpack to over 10,000 times", "far over the limit", "repeats one value"
TABLES = {
    "rows.parquet": (parquet(lambda: repeated(10_000, 8 << 20)), UNPACKS),
    "list.parquet": (parquet(lambda: one_list(repeated(10_000))), UNPACKS),
    "turns.parquet": (parquet(lambda: one_list(pa.StructArray.from_arrays([repeated(10_000)], ["content"]))), UNPACKS),
    "empty.parquet": (parquet(lambda: repeated(1_000_000, 1)), UNPACKS),
    "rows.arrow": (arrow(lambda: repeated(10_000, 8 << 20)), UNPACKS),
    "list.arrow": (arrow(lambda: one_list(repeated(10_000))), UNPACKS),
    "nulls.arrow": (arrow(lambda: one_list(pa.Array.from_buffers(pa.null(), 2**31 - 1, [None]))), REPEATS),
    "runs.arrow": (arrow(lambda: one_list(pa.RunEndEncodedArray.from_arrays([2**31 - 1], ["x"]))), REPEATS),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_each_is_refused_by_name_under_a_cap(tmp_path):
    expected = {}
    for name, (text, message) in RECIPES.items():
        (tmp_path / name).write_text(text)
        expected[tmp_path / name] = message
    for name, (write, message) in TABLES.items():
        write(tmp_path / name)
        expected[tmp_path / name] = message
    for name, text in {"aliases": ALIASES + "configs: [{config_name: *a11}]", "merges": MERGES + "configs: []"}.items():
        jsonl(tmp_path, sums(0, 1), f"{name}/a.jsonl").with_name("README.md").write_text(f"---\n{text}\n---\n")
        expected[tmp_path / name] = "its aliases expand"
    # Other data makes the file large enough for any ratio, and one row is still 10 GB.
    padded = {"question": one_list(repeated(10_000)), "noise": [np.random.default_rng(0).bytes(2 << 20)]}
    pq.write_table(pa.table(padded), tmp_path / "padded.parquet", store_schema=False)
    expected[tmp_path / "padded.parquet"] = OVER
    (tmp_path / "line.jsonl.bz2").write_bytes(bz2.compress(b"x" * (4 << 20)) * 100)
    expected[tmp_path / "line.jsonl.bz2"] = UNPACKS

    child = subprocess.run([sys.executable, "-c", CAPPED, *expected], capture_output=True, text=True, cwd=ROOT)
    assert child.returncode == 0, child.stderr
    outcomes = json.loads(child.stdout)
    for path, message in expected.items():
        assert path.name in outcomes[str(path)] and message in outcomes[str(path)], outcomes[str(path)]


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.binary(), pa.json_()], ids=str)
def test_a_parquet_batch_is_small_whatever_type_the_file_gives_its_text(kind):
    texts = pa.array(["x" * (1 << 20)] * 20).cast(getattr(kind, "storage_type", kind)).cast(kind)
    pq.write_table(pa.table({"question": texts}), stream := io.BytesIO())
    assert [len(batch) for batch in parquet_batches(stream, ExpansionLimit(None))] == [15, 5]


def test_values_that_repeat_the_one_before_are_decoded_in_small_batches():
    table, encoding = pa.table({"question": ["x" * (1 << 20)] * 20}), {"question": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, stream := io.BytesIO(), use_dictionary=False, column_encoding=encoding)
    assert [len(batch) for batch in parquet_batches(stream, ExpansionLimit(None))] == [15, 5]


def test_a_system_prompt_that_every_row_shares_is_no_reason_to_refuse(tmp_path):
    rows = [{"system": "rule " * 20_000, "question": f"q{n}", "answer": "a"} for n in range(200)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", compression="zstd")
    assert read(tmp_path / "a.parquet")[1].kept == 200


TEXTS = [["a" * 100], [], None, ["b" * 1000, "c" * 1000]]


@pytest.mark.parametrize(
    "array",
    [
        *(pa.array(TEXTS, kind(pa.string())) for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)),
        pa.array(TEXTS, pa.list_(pa.string_view())),
        pa.array(TEXTS, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        pa.array([{"turns": texts} for texts in TEXTS]),
        pa.array([[("", text) for text in texts or ()] for texts in TEXTS], pa.map_(pa.string(), pa.string())),
        pa.array([["".join(texts or ())] for texts in TEXTS], pa.list_(pa.string(), 1)),
        pa.array([[7] * 25, [], None, [7] * 500], pa.list_(pa.int32())),
        pa.RunEndEncodedArray.from_arrays([1, 3, 4], ["a" * 100, "", "b" * 2000]),
    ],
    ids=lambda array: str(array.type),
)
def test_a_rows_size_is_that_of_its_values(array):
    assert (row_sizes(array) // 100).tolist() == [1, 0, 0, 20]
    assert row_sizes(array.slice(2)).tolist() == row_sizes(array)[2:].tolist()
