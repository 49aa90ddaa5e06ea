import os
import shutil

import pytest
from transformers import BertConfig, T5Config, ViTConfig

from hs_assets.errors import UserError
from hs_assets_tests.target.families import pinned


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
    ("config", "name"),
    [(T5Config(), "t5"), (ViTConfig(), "vit"), (BertConfig(architectures=["BertForMaskedLM"]), "BertForMaskedLM")],
)
def test_other_kinds_of_model_are_refused_by_name(folder, store, config, name):
    config.save_pretrained(folder)
    with pytest.raises(UserError, match=f"is a {name}. A target must be a decoder-only"):
        pinned(folder, store)
