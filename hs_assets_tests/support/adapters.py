"""LoRA adapters of the tiny targets, written by peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapter(folder, base, scale=0.05, seed=0, **config):
    """Save a random adapter of the model in `base`, and return peft's model with it unmerged."""
    torch.manual_seed(seed)
    settings = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]} | config)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=scale)
    model.save_pretrained(folder)
    return model
