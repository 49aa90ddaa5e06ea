import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hs_assets.states import export as formats
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.export import exported
from hs_assets_tests.support.families import make_family
from hs_assets_tests.support.tiny import make_tokenizer, sums
from hs_assets_tests.support.torch_engine import one_at_a_time

IDS = ["same", "same", "../../escape", "/etc/escape", "x" * 400, "a\0b"]
STORED_IDS = [*IDS[:-1], "a\\x00b"]  # ingest spells control characters out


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
    assert [sample["conversation_id"] for sample in samples] == STORED_IDS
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


def test_specforge_gets_the_names_of_each_of_its_methods(captured):
    files = sorted(exported(captured, "specforge").glob("*.ckpt"))
    sample = torch.load(files[0], weights_only=True)
    model = AutoModelForCausalLM.from_pretrained(captured.target)
    expected = one_at_a_time(model, [sample["input_ids"].numpy()]).bfloat16()[None]
    assert len(files) == 6
    for name in ("hidden_state", "target_last_hidden_states"):
        torch.testing.assert_close(sample[name], expected[:, :, -1], rtol=0.01, atol=1e-3)
    for name in ("aux_hidden_state", "hidden_states"):
        torch.testing.assert_close(sample[name][..., :128], expected[:, :, [1, 4]].flatten(2), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_speculators_gets_a_last_state_that_the_final_norm_turns_into_ours(project, tmp_path, family):
    from datasets import load_from_disk

    model, project.target = make_family(family), tmp_path / "model"
    model.save_pretrained(project.target)
    make_tokenizer().save_pretrained(project.target)
    project.data(sums(0, 10))
    project.recipe(states={"layers": [0, 2], "codec": "bf16"})
    project.capture()
    project.data(sums(1, 10))
    project.capture()
    out = exported(project, "speculators")
    rows, counts = load_from_disk(out), torch.load(out / "token_freq.pt", weights_only=True)
    assert (len(rows), counts[2]) == (9, 9)
    assert sum(counts.values()) == sum(row["loss_mask"].sum() for row in rows)
    for number, row in enumerate(rows):
        sample = load_file(out / f"hidden_states/hs_{number}.safetensors")
        assert torch.equal(sample["token_ids"], row["input_ids"])
        states, expected = sample["hidden_states"].float(), one_at_a_time(model, [row["input_ids"].numpy()])
        states[:, -1] = model.model.norm(states[:, -1]).detach()
        torch.testing.assert_close(states, expected[:, [0, 2, 3]], rtol=0.02, atol=1e-3)

    project.data(sums(1, 12))
    project.capture()
    with pytest.raises(UserError, match="Choose an empty folder"):
        exported(project, "speculators")


def test_a_tiny_gain_does_not_spread_the_codecs_error():
    torch.manual_seed(0)
    gain = torch.cat([torch.tensor([1e-4, -1e-3]), 1 + torch.rand(62)])
    last = torch.rms_norm(torch.randn(50, 64), [64], gain) + 0.005 * torch.randn(50, 64)
    again = torch.rms_norm(formats.before_norm(last, gain), [64], gain)
    assert (again - last).norm() / last.norm() < 0.005
