"""Drafts in the forms in which others publish them."""

import json

import torch
from safetensors.torch import save_file


def interleaved(tensors, head_dim):
    """The same DFlash draft, for RoPE on neighbouring channels."""
    order = torch.stack([torch.arange(head_dim // 2), torch.arange(head_dim // 2, head_dim)], 1).flatten()
    return {
        name: tensor.unflatten(0, (-1, head_dim))[:, order].flatten(0, 1) if ".q_" in name or ".k_" in name else tensor
        for name, tensor in tensors.items()
    }


def with_mask_file(folder, config, embedding, token=7):
    """Move the mask to another token, and keep its embedding in a file. Return the new config."""
    section = config["dflash_config"]
    row = embedding[section["mask_token_id"]].clone()
    torch.save({"mask_token_id": token, "embedding": row}, folder / "mask_embedding.pt")
    return config | {"dflash_config": section | {"mask_token_id": token}}


def write_shards(folder, config, tensors, pickled=False):
    stem, suffix, save = ("pytorch_model", "bin", torch.save) if pickled else ("model", "safetensors", save_file)
    shard_of = {name: f"{stem}-0000{1 + number % 2}-of-00002.{suffix}" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({name: tensors[name].clone() for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def eagle3_tensors(hidden=64, fc=True, input_norm=False, qk_norms=False, vocabulary=512):
    """Random tensors of an EAGLE3 draft with two heads of 32, for three states of a target that is 64 wide."""
    shapes = {"lm_head": (256, hidden), "norm": (hidden,)}
    layer = {f"{name}norm": (hidden,) for name in ("input_layer", "hidden_", "post_attention_layer")}
    layer |= {f"self_attn.{name}_proj": (64 if name == "q" else 32, 2 * hidden) for name in "qkv"}
    layer |= {"self_attn.o_proj": (hidden, 64), "mlp.down_proj": (hidden, 128)}
    layer |= {"mlp.gate_proj": (128, hidden), "mlp.up_proj": (128, hidden)}
    layer |= {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,)} if qk_norms else {}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (hidden, 192)} if fc else {}
    shapes |= {"input_norm": (192,)} if input_norm else {}
    shapes |= {"embed_tokens": (vocabulary, hidden)} if hidden != 64 else {}
    generator = torch.Generator().manual_seed(0)
    noise = {f"{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors = {name: 1 + 0.3 * value if value.dim() == 1 else 0.1 * value for name, value in noise.items()}
    return tensors | {"d2t": torch.arange(256)}


EAGLE3_LAYER = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
EAGLE3_LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": 512}
EAGLE3_LAYER |= {"rms_norm_eps": 1e-6, "max_position_embeddings": 1024, "rope_theta": 10000.0}
EAGLE3 = EAGLE3_LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 256}
