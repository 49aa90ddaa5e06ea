import json

from safetensors.torch import load_file, save_file

from hs_assets_tests.support.families import SMALL, make_family


def saved(folder, family="llama", settings=SMALL, edit=None, **config):
    model = make_family(family, settings)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if edit:
        edit(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return model
