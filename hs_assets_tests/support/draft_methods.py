import json

import safetensors.torch


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return str(folder)
