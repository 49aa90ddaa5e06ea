"""Tiny targets that ship MTP heads as published ones do, and an exported head run as a server runs it."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.func import functional_call
from transformers import AutoConfig, AutoModel

from hs_assets_tests.support.families import EXPERTS, FAMILIES, LINEAR, SCALED, SMALL, make_family, rope
from hs_assets_tests.support.tiny import make_tokenizer

DEPTH, WIDTH = SMALL["num_hidden_layers"], SMALL["hidden_size"]
QWEN = ("mtp.layers.{head}.", "mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
DEEPSEEK = ("model.layers.{layer}.", "model.layers.{layer}.", "enorm", "hnorm", "eh_proj", "shared_head.norm")
MIMO = (*["model.mtp_layers.{head}."] * 2, "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")

YARN = rope("yarn", factor=4.0, original_max_position_embeddings=256, mscale=1.0, mscale_all_dim=1.0)
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LATENT = {"qk_rope_head_dim": 16, "head_dim": 16}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
QWEN3_5 = SMALL | LINEAR | rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
ONE, MIMO_MODEL = {"num_nextn_predict_layers": 1}, {"architectures": ["MiMoForCausalLM"]}
TARGETS = {  # its model type, its config, the names of the head that it ships, and what its config says of that
    "llama": ("llama", SMALL | SCALED, None, {}),
    "qwen3": ("qwen3", SMALL | {"head_dim": 64}, None, {}),
    "mimo": ("qwen2", SMALL, MIMO, ONE | MIMO_MODEL),
    "deepseek_v3": ("deepseek_v3", FAMILIES["deepseek_v3"][0] | LATENT | YARN, DEEPSEEK, ONE | ROUTING),
    "glm4_moe": ("glm4_moe", SMALL | ROUTED | {"use_qk_norm": True, "attention_bias": True}, DEEPSEEK, ONE),
    "qwen3_next": ("qwen3_next", FAMILIES["qwen3_next"][0], QWEN, {}),
    "qwen3_5": ("qwen3_5", {"text_config": QWEN3_5, "vision_config": VISION}, QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | SHARED, QWEN, {"mtp_num_hidden_layers": 1}),
}


def save_with_head(folder, name, **changes):
    """The head's layer is a copy of the target's last, with its weights disturbed."""
    kind, settings, names, keys = TARGETS[name]
    model = make_family(kind, settings | changes)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(keys)
    (folder / "config.json").write_text(json.dumps(config))
    if names:
        tensors = load_file(folder / "model.safetensors")
        layer, around = (prefix.format(head=0, layer=DEPTH) for prefix in names[:2])
        for key in list(tensors):
            if suffix := key.partition(f".layers.{DEPTH - 1}.")[2]:
                common = 5 if "correction_bias" in suffix else 0
                tensors[layer + suffix] = tensors[key] + 0.03 * torch.randn_like(tensors[key]) + common
        for part in names[2:]:
            gain = (names is not QWEN) + 0.2 * torch.randn(WIDTH)
            tensors[f"{around}{part}.weight"] = gain if "norm" in part else torch.randn(WIDTH, 2 * WIDTH) / 10
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class ServedMtp:
    """Reads only the exported config and tensors. Each head is transformers' layer on one causal sequence."""

    def __init__(self, config, tensors, target):
        self.tensors, self.target = tensors, target
        config = config.get("text_config", config)
        self.heads = config.get("mtp_num_hidden_layers") or config["num_nextn_predict_layers"]
        self.names = next(names for names in (QWEN, DEEPSEEK, MIMO) if any(names[3] in key for key in tensors))
        if config.get("qk_rope_head_dim") == 0:
            config = config | {"model_type": "llama"}
        self.model = AutoModel.from_config(AutoConfig.for_model(**config), attn_implementation="eager").float()
        self.model.set_experts_implementation("eager")

    def draft(self, states, ids, row, steps):
        """The logits of each step after the target has seen tokens 0 to `row`, given the true tokens."""
        hidden, tokens, logits = states[: row + 1], ids[1 : row + 2], []
        for step in range(steps):
            output = self._head(step % self.heads, hidden, tokens)
            logits.append(output[-1] @ self.target.head.weight.T)
            if self.heads == 1:
                hidden, tokens = torch.cat([hidden, output[-1:]]), ids[1 : row + 3 + step]
            else:
                hidden, tokens = output, ids[2 + step : row + 3 + step]
        return logits

    def _head(self, head, hidden, tokens):
        layer, around = (prefix.format(head=head, layer=DEPTH + head) for prefix in self.names[:2])
        token_norm, hidden_norm, fc, norm = (self.tensors[f"{around}{part}.weight"] for part in self.names[2:])
        embedded = self.target.embedding[tokens]
        if self.names is not QWEN:
            embedded[0] = 0
        halves = [self._norm(embedded, token_norm), self._norm(hidden, hidden_norm)]
        x = (torch.cat(halves[::-1] if self.names is MIMO else halves, 1) @ fc.T)[None]
        block = self.model.layers[-1]
        weights = {name: self._tensor(layer + name) for name in block.state_dict()}
        axes = (3, 1, -1) if hasattr(self.model.rotary_emb, "mrope_section") else (1, -1)
        options = {
            "position_embeddings": self.model.rotary_emb(x, torch.arange(len(tokens)).expand(axes)),
            "attention_mask": torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1),
        }
        return self._norm(functional_call(block, weights, x, options)[0], norm)

    def _tensor(self, name):
        if name in self.tensors:
            return self.tensors[name]
        if ".self_attn." in name:
            module, part, _ = name.rsplit(".", 2)
            sizes = [getattr(self.model.layers[-1].self_attn, f"{x}_proj").out_features for x in "qkv"]
            return self.tensors[f"{module}.qkv_proj.weight"].split(sizes)["qkv".index(part[0])]
        module, _, stack = name.rpartition(".")
        parts = ("gate", "up") if stack == "gate_up_proj" else ("down",)
        return torch.stack(
            [torch.cat([self.tensors[f"{module}.{n}.{x}_proj.weight"] for x in parts]) for n in range(4)]
        )

    def _norm(self, x, weight):
        return F.rms_norm(x, (WIDTH,), weight + (self.names is QWEN), self.model.config.rms_norm_eps)
