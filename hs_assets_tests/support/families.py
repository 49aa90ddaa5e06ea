"""A tiny random model of each family, with the traits that set the family apart turned on."""

import torch
import transformers
from transformers import AutoConfig

from hs_assets.recipe import Recipe
from hs_assets.target.model import auto_class
from hs_assets.target.pin import pin_target
from hs_assets_tests.support.tiny import SIZES

SMALL = SIZES | {"num_hidden_layers": 4, "tie_word_embeddings": False}
TIED = {"tie_word_embeddings": True}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CHUNKS = {"attention_chunk_size": 8, "intermediate_size_mlp": 64}
UNEVEN = {  # Gemma 4's layers differ in their heads, and have embeddings of their own or another's keys
    "global_head_dim": 64,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 512,
}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
# As many layers as the text model has, so that taking the tower for it would show.
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 4}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **more}}


SCALED = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)
LONG = rope("longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8, partial_rotary_factor=0.5)
SECTIONS = rope("default", mrope_section=[4, 6, 6])

FAMILIES = {  # its config, and whether it packs
    "llama": (SMALL | SCALED, True),
    "llama4_text": (SMALL | LOCAL_EXPERTS | CHUNKS | {"floor_scale": 32, "attn_scale": 2.0}, False),
    "qwen2": (SMALL | TIED | WINDOWS | {"use_sliding_window": True}, True),
    "qwen3": (SMALL, True),
    "qwen3_moe": (SMALL | EXPERTS | {"num_experts": 4}, True),
    "mistral": (SMALL | {"sliding_window": 8}, True),
    "mixtral": (SMALL | LOCAL_EXPERTS | {"output_router_logits": True}, True),  # as fine-tuning leaves it
    "gemma2": (SMALL | TIED | WINDOWS | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}, False),
    "gemma3_text": (SMALL | TIED | WINDOWS, True),
    "gemma4_text": (SMALL | TIED | WINDOWS | UNEVEN | {"final_logit_softcapping": 2.0}, True),
    "gpt_oss": (SMALL | WINDOWS | LOCAL_EXPERTS, False),
    "deepseek_v2": (SMALL | LATENT | {"head_dim": 8, "num_key_value_heads": 2, "first_k_dense_replace": 4}, True),
    "deepseek_v3": (
        SMALL
        | EXPERTS
        | LATENT
        | {"head_dim": 8, "num_key_value_heads": 2, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
        | {"first_k_dense_replace": 1},
        True,
    ),
    "phi": (SMALL | {"partial_rotary_factor": 0.5}, True),
    "phi3": (SMALL | LONG | {"original_max_position_embeddings": 32}, False),
    "granite": (SMALL | {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}, True),
    "cohere": (SMALL | TIED | {"logit_scale": 0.25}, True),
    "falcon_h1": (SMALL | MAMBA | {"mamba_d_ssm": 128, "lm_head_multiplier": 0.3}, False),
    "qwen3_next": (SMALL | EXPERTS | LINEAR | {"num_experts": 4, "shared_expert_intermediate_size": 32}, False),
    "lfm2": (SMALL | {"full_attn_idxs": [1, 3]}, False),
    "gemma3": ({"text_config": SMALL | TIED | WINDOWS, "vision_config": TOWER | {"image_size": 64}}, True),
    "qwen2_5_vl": (
        {"text_config": SMALL | SECTIONS, "vision_config": TOWER | {"depth": 4, "num_heads": 2, "out_hidden_size": 64}},
        True,
    ),
}


def make_family(family, settings=None):
    """As it is published: a vision-language model has its tower. No norm's weight is 1, and no bias 0."""
    config = AutoConfig.for_model(family, **settings or FAMILIES[family][0])
    auto = transformers.AutoModelForImageTextToText if hasattr(config, "vision_config") else auto_class(config)
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def pinned(folder, store, **settings):
    target = {"model": str(folder), **settings}
    return pin_target(Recipe(file=folder / "demo.yaml", target=target, datasets={"a": {"path": "a"}}), store)
