"""A ModelOpt dump as a dataset, written as each of its engines writes it."""

import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from hs_assets.states.shards import EncodedBatch, Shard, codec_of
from hs_assets.utils.errors import CheckFailed
from hs_assets_tests.support import tiny
from hs_assets_tests.support.torch_engine import samples

LAYERS = [1, 3, 4]  # the eagle preset's
ROWS = samples(20, 50, 33, 12)


def dump(project, engines, layers=LAYERS, model=None):
    """Returns what should be stored. Dumped states are 1% too large, to tell them from ones computed again."""
    model, folder, stored = model or AutoModelForCausalLM.from_pretrained(project.target), project.folder / "dump", []
    folder.mkdir(exist_ok=True)
    before = []
    model.model.norm.register_forward_pre_hook(lambda module, args: before.append(args[0][0]))
    for number, (row, engine) in enumerate(zip(ROWS, engines, strict=True)):
        ids = torch.tensor(row)
        with torch.no_grad():
            states = torch.stack(model(ids[None], output_hidden_states=True).hidden_states, 2)[0] * 1.01
        auxiliary, last = states[:, [layer + (engine != "vllm") for layer in layers]], states[:, -1]
        saved = {"input_ids": ids, "aux_hidden_states": auxiliary.flatten(1), "conversation_id": str(number)}
        saved = {
            "transformers": saved | {"hidden_states": last, "loss_mask": (torch.arange(len(ids)) > 5).long()},
            "vllm": saved | {"hidden_states": before[-1]},
            "flagged": saved | {"hidden_states": before[-1], "hidden_states_prenorm": True},
            "trtllm": [saved | {"hidden_state": last, "input_ids": ids.tolist()}],
            "early": saved | {"hidden_states": states[:, -2]},
        }[engine]
        torch.save(saved, folder / f"{number}.pt")
        stored.append(torch.cat([auxiliary, (last / 1.01 if engine in ("vllm", "flagged") else last)[:, None]], 1))
    return stored


def captured(project, **states):
    if "layers" in states:  # or the wider states that are stored would serve, and no file would be read
        shutil.rmtree(project.store / "states", ignore_errors=True)
    project.recipe(dataset={"path": "dump"}, states={"codec": "bf16", **states}, tokens={"max_length": 40})
    pipeline = project.capture()
    [chunk] = pipeline.inputs().chunks
    shard = Shard(pipeline.artifact("states", chunk.digest))
    entries = [(shard, entry) for entry in shard.index()]
    return EncodedBatch(codec_of(pipeline.states), entries, torch.device("cpu")).decode(torch.float32)


def same(batch, stored, slots=slice(None)):
    torch.testing.assert_close(batch.states, torch.cat([rows[:40, slots] for rows in stored]), rtol=0.005, atol=1e-4)


def test_states_come_from_the_files_with_the_final_norm_added_where_it_lacks(project):
    stored = dump(project, ["transformers", "flagged", "trtllm", "transformers"])
    batch = captured(project)
    same(batch, stored)
    assert batch.loss_mask[:60].tolist() == [False] * 6 + [True] * 54
    same(captured(project, layers=[3]), stored, [1, 3])


def test_a_dump_that_is_a_layer_off_says_which_layers_it_holds(project):
    stored = dump(project, ["vllm"] * 4)
    with pytest.raises(CheckFailed, match=r"set states\.layers: \[0, 2, 3\]"):
        captured(project)
    assert project.count("states") == 0
    same(captured(project, layers=[0, 2, 3]), stored)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engines": ["transformers", "vllm", "transformers", "transformers"]}, r"1\.pt equal layers \[0, 2, 3\]"),
        ({"engines": ["transformers"] * 4, "layers": [1, 3, 5]}, r"equal layers \[1, 3, 5\]"),
        ({"engines": ["early"] * 4}, "is the output of layer 6, not of 7"),
        ({"engines": ["transformers"] * 4, "model": tiny.make_model(seed=1)}, "is no state of the target"),
    ],
)
def test_other_states_are_refused(project, options, message):
    dump(project, **options)
    with pytest.raises(CheckFailed, match=message):
        captured(project)


def test_renamed_files_are_found_again(project):
    stored = dump(project, ["transformers"] * 4)
    captured(project)
    for file in list((project.folder / "dump").iterdir()):
        file.rename(file.with_name(f"moved-{file.name}"))
    same(captured(project, layers=[4]), stored, [2, 3])


def test_a_bad_file_is_counted_and_its_code_is_not_run(project):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(project.folder / "ran"),)

    stored = dump(project, ["transformers"] * 4)
    torch.save({"input_ids": Program()}, project.folder / "dump/code.pt")
    torch.save({"input_ids": torch.ones(3).long(), "hidden_states": torch.ones(4, 64)}, project.folder / "dump/odd.pt")
    (project.folder / "dump/cut.pt").write_bytes((project.folder / "dump/0.pt").read_bytes()[:500])
    same(captured(project), stored)
    assert project.status()["rows"]["dropped"] == {"malformed dump file": 3}
    assert not (project.folder / "ran").exists()


def test_the_command_takes_a_dump_to_a_draft(project, cli):
    stored = dump(project, ["flagged"] * 4)
    project.recipe(dataset={"path": "dump"}, states={"codec": "bf16"}, tokens={"max_length": 40})
    status, _, error = cli("run", "demo.yaml")
    assert status == 0, error
    assert len(project.status()["drafts"]) == 1
    same(captured(project), stored)
