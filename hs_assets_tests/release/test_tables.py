"""The pandas tables of a recipe's versions and datasets."""

import re
from pathlib import Path

import pandas as pd

from hs_assets.pipeline.drafts import evaluation_of
from hs_assets.registry.tables import VERSION_COLUMNS, dataset_table, version_table
from hs_assets.release import gate
from hs_assets_tests.support.nights import night, planned, write_recipe
from hs_assets_tests.support.tiny import sums


def versions_of(project):
    pipeline = project.pipeline()
    return version_table(pipeline.releases(), lambda inputs: evaluation_of(pipeline, inputs)[1])


def test_a_recipe_without_versions_has_every_column_and_no_row(project):
    project.data(sums(0, 4))
    project.recipe()
    table = versions_of(project)
    assert table.empty and table.dtypes.astype(str).to_dict() == VERSION_COLUMNS


def test_each_version_has_a_row_with_what_became_of_it(released):
    released.data(sums(0, 68))
    night(released)
    gate.set_release(released.pipeline(), None)
    released.data(sums(0, 72))
    planned(released)
    table, drafts = versions_of(released), released.status()["drafts"]

    assert list(table.index) == ["v0001", "v0002", "v0003"] and table.index.name == "version"
    assert table[["rows", "trained", "released", "was_released", "rolled_back"]].values.tolist() == [
        [64, True, True, True, False],
        [68, True, False, True, True],
        [72, False, False, False, False],
    ]
    assert table.loc["v0002", ["parent", "new_rows", "passed"]].tolist() == ["v0001", 4, True]
    assert table.loc["v0002", "decided_at"] == pd.Timestamp(drafts[1]["gate"]["time"])
    for column in ("acceptance_length", "predicted_length", "length: all prompts", "length: dataset main"):
        assert table[column].dropna().tolist() == [draft["predicted"]["length"] for draft in drafts]
    assert table.loc["v0003", ["passed", "why", "decided_at", "acceptance_length", "speedup"]].isna().all()

    points = re.findall(r"<title>(v\d+), dataset main: ([\d.]+)<", Path(drafts[1]["report"]).read_text())
    assert points == [(draft["version"], f"{draft['predicted']['length']:.2f}") for draft in drafts]


def test_a_datasets_chunks_add_up_to_the_rows_that_were_not_dropped(project):
    project.data(sums(0, 12))
    too_long = {"question": "What is 1 plus 1? " * 400, "answer": "It has no room."}  # dropped when it is tokenized
    project.data([*sums(20, 23), too_long], "few.jsonl")
    datasets = {"many": {"path": "data.jsonl", "chunk_rows": 8}, "few": {"path": "few.jsonl", "weight": 2.5}}
    write_recipe(project, datasets=datasets)
    pipeline = project.tokenize()
    table = dataset_table(pipeline.store, pipeline.inputs())
    assert list(table.itertuples(name=None)) == [("few", 3, 2.5), ("many", 12, 1.0)]
