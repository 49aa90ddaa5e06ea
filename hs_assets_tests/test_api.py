import pickle
import subprocess
import sys

import dagster as dg
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from hs_assets.api import Samples, UserError, definitions, history
from hs_assets_tests.support.stores import contents
from hs_assets_tests.support.tiny import sums


def test_samples_hold_the_targets_states_and_the_splits_part_them(project):
    project.data(sums(0, 12))
    file = project.recipe(states={"codec": "int8"}, evaluation={"validation_share": 0.3})
    with pytest.raises(UserError, match="--until states"):
        Samples(file)
    project.capture()
    training, validation = Samples(file, dtype=torch.float32), Samples(file, "validation")
    every = [tuple(sample.input_ids.tolist()) for split in (training, validation) for sample in split]
    assert len(every) == len(set(every)) == 12 > len(training) > 0
    assert list(map(len, every)) == [*training.lengths, *validation.lengths]
    assert validation[0].last_state.dtype == torch.bfloat16

    sent = pickle.loads(pickle.dumps(training))  # as to a spawned worker
    sample = next(iter(DataLoader(sent, batch_size=None, shuffle=True)))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(project.target)
        hidden = model(sample.input_ids[None], output_hidden_states=True).hidden_states
    wanted = torch.stack([hidden[layer + 1][0] for layer in training.layers], 1)
    assert (sample.layer_states - wanted).norm() < 0.02 * wanted.norm()
    assert (sample.last_state - hidden[-1][0]).norm() < 0.02 * hidden[-1].norm()
    assert (bool(sample.loss_mask[0]), bool(sample.loss_mask[-1])) == (False, True)


def test_definitions_merge_into_a_project_that_has_its_own_executor(project):
    project.recipe(dataset={"path": "data.jsonl"})

    @dg.asset
    def logs():
        project.data(sums(0, 4))

    @dg.asset(deps=[dg.AssetKey(["demo", "draft"])])
    def deployed(): ...

    theirs = dg.Definitions([logs, deployed], executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(theirs, definitions(project.folder))
    dg.Definitions.validate_loadable(merged)
    assert merged.executor is dg.multiprocess_executor
    assert [sensor.name for sensor in merged.sensors] == ["reconcile", "releases"]
    assert merged.resolve_asset_graph().get(dg.AssetKey(["demo", "draft"])).is_materializable

    [source] = [key for key in merged.resolve_all_asset_keys() if key.path[-1] == "source"]
    job, instance = merged.resolve_implicit_global_asset_job_def(), dg.DagsterInstance.ephemeral()
    for key in (logs.key, source):
        job.execute_in_process(instance=instance, asset_selection=[key])
    assert project.status()["rows"]["kept"] == 4


@pytest.mark.slow
def test_history_has_a_row_for_each_version_and_changes_nothing(project):
    file = project.recipe(evaluation={"serve": False, "samples": 2}, release={"samples": 2})
    empty = history(file)
    assert empty.empty and not project.store.exists()
    for rows in (6, 8):
        project.data(sums(0, rows))
        project.run()
    before = contents(project.store)
    table = history(file)
    assert contents(project.store) == before
    assert list(table.index) == ["v0001", "v0002"] and set(empty.columns) <= set(table.columns)
    assert (list(table.rows), list(table.released)) == ([6, 8], [False, True])
    assert table.loc["v0002", "parent"] == "v0001" and table.served_length.isna().all()
    assert list(table.acceptance_length) == [draft["predicted"]["length"] for draft in project.status()["drafts"]]


def test_importing_the_api_loads_no_slow_library():
    code = "import sys, hs_assets.api; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"dagster", "datasets", "pandas", "torch", "transformers"}.intersection(loaded)


def test_a_missing_folder_is_not_taken_for_an_empty_one(tmp_path):
    with pytest.raises(UserError, match="There is no folder"):
        definitions(tmp_path / "gone")
