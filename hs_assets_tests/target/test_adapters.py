"""Targets that are not loaded from where they are: adapters, and models at a URL."""

import json
import os
import shutil
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from transformers import AutoTokenizer

from hs_assets.target import files
from hs_assets.target.model import load_model
from hs_assets.target.weights import read_parts
from hs_assets.utils.errors import UserError
from hs_assets_tests.support import tiny
from hs_assets_tests.support.adapters import save_adapter
from hs_assets_tests.support.families import pinned

IDS = torch.arange(3, 23)[None]


@pytest.fixture
def bucket():
    fs = fsspec.filesystem("memory")
    root = f"/{uuid.uuid4().hex}"

    def upload(folder, name):
        fs.put(f"{folder}/", f"{root}/{name}", recursive=True)
        return f"memory://{root}/{name}"

    yield upload
    fs.rm(root, recursive=True)


def edit_config(adapter, **keys):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("config", [{}, {"use_dora": True}, {"target_modules": ["lm_head", "up_proj"]}])
def test_an_adapter_computes_what_peft_does(target, tmp_path, store, config):
    expected = save_adapter(tmp_path, target, **config)(IDS, output_hidden_states=True)
    adapted = pinned(tmp_path, store)
    torch.testing.assert_close(load_model(adapted, "float32")(IDS).logits, expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(read_parts(adapted).head(expected.hidden_states[-1]), expected.logits, atol=1e-4, rtol=0)
    assert not torch.allclose(load_model(adapted.base, "float32")(IDS).logits, expected.logits, atol=0.01)
    assert adapted.pin.adapter.unservable == next(iter(config), None)
    assert adapted.pin.adapter.modules == config.get("target_modules", ["down_proj", "q_proj", "v_proj"])
    merged = Path(adapted.loadable()[0])
    assert (merged / "generation_config.json").read_bytes() == (target / "generation_config.json").read_bytes()


def test_an_adapters_pin_follows_it_and_its_base(target, tmp_path, store):
    base = shutil.copytree(target, tmp_path / "base")
    adapter = tmp_path / "adapter"
    save_adapter(adapter, base)
    first = pinned(adapter, store)
    assert first.pin.tokenizer == first.base.pin.tokenizer
    assert pinned(adapter, store, base=str(target)).pin == first.pin

    save_adapter(adapter, base, seed=1)
    second = pinned(adapter, store)
    tiny.make_model(seed=1).save_pretrained(base)
    with pytest.raises(UserError, match="changed while it was in use"):
        store.check_guards()
    with pytest.raises(UserError, match="changed while it was in use"):
        second.loadable()
    assert len({one.pin.weights for one in (first.base, first, second, pinned(adapter, store))}) == 4


def test_an_adapters_own_tokenizer_replaces_that_of_its_base(target, tmp_path, store):
    save_adapter(tmp_path, target)
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "tuned"
    tokenizer.save_pretrained(tmp_path)
    adapted = pinned(tmp_path, store)
    assert adapted.load(AutoTokenizer).chat_template == "tuned"
    assert adapted.pin.tokenizer != adapted.base.pin.tokenizer
    assert adapted.pin.vocabulary == adapted.base.pin.vocabulary


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_model_name_or_path": "/trainer/models/base"}, r"does not exist\. Set target\.base"),
        ({"base_model_name_or_path": "my models/base"}, r"is no folder, and .* Set target\.base"),
        ({"base_model_name_or_path": "memory://base"}, r"names no hub id or folder as its base\. Set target\.base"),
        ({"base_model_name_or_path": "."}, "is an adapter too"),
        ({"num_virtual_tokens": 8}, "`num_virtual_tokens`, which cannot be merged"),
        ({"r": "four"}, r"has a damaged adapter_config\.json"),
        ({"target_modules": ["q_proj"]}, "does not fit its base"),  # peft would ignore the other tensors
        ({"r": 8}, "does not fit its base"),
    ],
)
def test_a_wrong_adapter_is_refused_with_the_fix(target, tmp_path, store, keys, message):
    save_adapter(tmp_path, target)
    edit_config(tmp_path, **keys)
    with pytest.raises(UserError, match=message):
        pinned(tmp_path, store).loadable()


def test_only_an_adapter_has_a_base(target, store):
    with pytest.raises(UserError, match=r"Remove target\.base"):
        pinned(target, store, base=str(target))


def test_a_model_in_a_bucket_is_the_same_target_as_its_folder(target, tmp_path, store, bucket):
    url = bucket(target, "model")
    remote = pinned(tmp_path, store, model=url)
    assert remote.pin == pinned(target, store).pin
    assert not list(Path(remote.loadable(with_weights=False)[0]).glob("*.safetensors"))
    assert load_model(remote, "float32")(IDS).logits.equal(tiny.make_model()(IDS).logits)

    expected = save_adapter(tmp_path / "adapter", target)(IDS).logits
    adapted = pinned(tmp_path, store, model=bucket(tmp_path / "adapter", "adapter"), base=url)
    torch.testing.assert_close(load_model(adapted, "float32")(IDS).logits, expected, atol=1e-4, rtol=0)

    bucket(tiny.save_target(tmp_path / "later", seed=1), "model")
    assert pinned(tmp_path, store, model=url).pin.weights != remote.pin.weights
    with pytest.raises(UserError, match="There is no model at"):
        pinned(tmp_path, store, model=f"{url}-absent")


def test_the_cache_keeps_only_whole_folders_that_are_in_use():
    def fail(folder):
        (folder / "half").touch()
        raise UserError("stopped")

    with pytest.raises(UserError, match="stopped"):
        files.cached_folder("old", fail)
    old = files.cached_folder("old", lambda folder: (folder / "whole").touch())
    assert [file.name for file in old.iterdir()] == ["whole"]
    used = files.cached_folder("used", lambda folder: None)
    for folder in (old, used):
        os.utime(folder, (0, 0))
    files.cached_folder("used", fail)
    files.cached_folder("new", lambda folder: None)
    assert (old.exists(), used.exists()) == (False, True)
