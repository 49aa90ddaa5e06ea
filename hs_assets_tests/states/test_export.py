import pytest
import torch
from transformers import AutoModelForCausalLM

from hs_assets_tests.states.test_torch_engine import one_at_a_time
from hs_assets_tests.tiny import sums

IDS = ["same", "same", "../../escape", "/etc/escape", "x" * 400, "a\0b"]


@pytest.fixture
def captured(project):
    project.data([row | {"id": name} for row, name in zip(sums(0, 6), IDS, strict=True)])
    project.recipe(states={"layers": [1, 4, 7], "codec": "bf16"})
    project.capture()
    return project


def export(cli, out):
    return cli("export", "demo.yaml", "--format", "modelopt", "--out", out)


def test_one_safe_file_for_each_sample_and_nothing_outside_the_folder(captured, cli, tmp_path):
    before, out = set(tmp_path.rglob("*")), captured.folder / "dump"
    assert export(cli, out)[0] == 0
    files = sorted(out.iterdir())
    assert set(tmp_path.rglob("*")) - before == {out, *files}
    samples = [torch.load(file, weights_only=True) for file in files]
    assert [sample["conversation_id"] for sample in samples] == IDS
    model = AutoModelForCausalLM.from_pretrained(captured.target)
    for sample in samples:
        assert set(sample) == {"input_ids", "hidden_states", "aux_hidden_states", "loss_mask", "conversation_id"}
        expected = one_at_a_time(model, [sample["input_ids"].numpy()]).bfloat16()
        torch.testing.assert_close(sample["hidden_states"], expected[:, -1], rtol=0.01, atol=1e-3)
        torch.testing.assert_close(sample["aux_hidden_states"], expected[:, [1, 4, 7]].flatten(1), rtol=0.01, atol=1e-3)
        assert sample["loss_mask"].shape == sample["input_ids"].shape
        assert sample["loss_mask"].tolist() == sorted(sample["loss_mask"].tolist()) != [1] * len(expected)


def test_a_failed_write_leaves_only_whole_files_and_the_command_resumes(captured, cli, monkeypatch):
    calls = []

    def full_disk(descriptor):
        calls.append(descriptor)
        if len(calls) == 3:
            raise OSError(28, "No space left on device")

    out = captured.folder / "dump"
    monkeypatch.setattr("os.fsync", full_disk)
    status, _, error = export(cli, out)
    assert status == 1
    assert "No space left" in error
    assert [torch.load(file, weights_only=True)["conversation_id"] for file in sorted(out.iterdir())] == IDS[:2]
    assert export(cli, out)[0] == 0
    assert len(list(out.iterdir())) == 6


def test_states_of_two_recipes_never_mix_in_a_folder(captured, cli):
    export(cli, "dump")
    captured.recipe(states={"layers": [2, 3]})
    assert "--until states" in export(cli, "dump")[2]
    captured.capture()
    assert "Choose an empty folder" in export(cli, "dump")[2]


def test_rows_that_left_the_source_are_left_out(captured, cli):
    captured.data(sums(1, 6))
    captured.capture()
    export(cli, "dump")
    assert len(list((captured.folder / "dump").iterdir())) == 5
