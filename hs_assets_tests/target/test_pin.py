import json
import os
import shutil

import pytest
from huggingface_hub import constants
from transformers import BertConfig, T5Config, ViTConfig

from hs_assets.utils.errors import UserError
from hs_assets_tests.support.drafts import make_draft
from hs_assets_tests.support.families import pinned


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


def test_a_pin_follows_the_content_of_a_folder(target, folder, store):
    first = pinned(folder, store).pin
    assert pinned(target, store).pin == first

    file = folder / "model.safetensors"
    before = file.stat()
    with file.open("r+b") as stream:  # as `cp -p` would
        stream.seek(-4, os.SEEK_END)
        stream.write(b"1234")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = pinned(folder, store).pin
    assert (second.weights != first.weights, second.tokenizer) == (True, first.tokenizer)

    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("other")
    third = pinned(folder, store).pin
    assert (third.weights, third.tokenizer != second.tokenizer) == (second.weights, True)


def test_a_folder_has_no_revision(folder, store):
    with pytest.raises(UserError, match=r"Remove target\.revision"):
        pinned(folder, store, revision="main")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["adapter_config.json", "adapter_model.bin"], "Pickled weights are never loaded"),
        (["adapter_config.json", "config.json", "model.safetensors"], "holds both a whole model and"),
        (["config.json", "pytorch_model.bin"], "has pickled weights"),
        (["model.gguf"], "holds GGUF weights"),
        (["config.json", "training_args.bin"], r"has no weights in \.safetensors files"),
        (["model.safetensors"], r"has no config\.json"),
    ],
)
def test_a_folder_that_is_no_whole_model_is_told_what_it_is(tmp_path, store, files, message):
    (folder := tmp_path / "model").mkdir()
    for name in files:
        (folder / name).write_text("{}")
    with pytest.raises(UserError, match=message):
        pinned(folder, store)


@pytest.mark.parametrize("url", ["s3://me:hunter2@bucket/model", "https://models.example/a", "hf://owner/name"])
def test_a_web_address_or_a_url_with_a_password_is_refused(tmp_path, store, url):
    with pytest.raises(UserError, match=r"target\.model (is a web address|holds a password)") as raised:
        pinned(tmp_path, store, model=url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "auto_map"),
    [
        ("config.json", {"AutoConfig": "other/code--configuration.Config"}),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "other/code--tokenization.Tokenizer"]}),
    ],
)
def test_a_revision_cannot_pin_the_code_of_another_repository(target, tmp_path, store, monkeypatch, name, auto_map):
    commit = "a" * 40
    file = shutil.copytree(target, tmp_path / "hub/models--maker--shipped/snapshots" / commit) / name
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": auto_map}))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"takes its code from other/code, which target\.revision cannot pin"):
        pinned(tmp_path, store, model="maker/shipped", revision=commit, trust_remote_code=True)


@pytest.mark.parametrize(
    ("config", "name"),
    [(T5Config(), "t5"), (ViTConfig(), "vit"), (BertConfig(architectures=["BertForMaskedLM"]), "BertForMaskedLM")],
)
def test_other_kinds_of_model_are_refused_by_name(folder, store, config, name):
    config.save_pretrained(folder)
    with pytest.raises(UserError, match=f"is a {name}. A target must be a decoder-only"):
        pinned(folder, store)


@pytest.mark.parametrize("method", ["eagle3", "dflash", "dspark"])
def test_a_draft_is_refused_as_a_target(folder, store, method):
    draft, _ = make_draft(type=method)
    (folder / "config.json").write_text(json.dumps(draft.config))
    with pytest.raises(UserError, match=r"is a draft\. Name the model that it drafts for"):
        pinned(folder, store)
