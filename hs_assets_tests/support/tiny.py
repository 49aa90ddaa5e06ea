"""Tiny real models and tokenizers, made on the spot."""

import json
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

ROOT = Path(__file__).parents[2]
QUICKSTART = ROOT / "recipes/data/quickstart.jsonl"
VOCABULARY = 512

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def smallest_config(hidden_size=16):
    """For tests that take hundreds of recipes through every stage."""
    sizes = {"hidden_size": hidden_size, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 8}
    return LlamaConfig(**SIZES | sizes)


def make_tokenizer():
    model = ByteLevelBPETokenizer()
    texts = [m["content"] for line in QUICKSTART.read_text().splitlines() for m in json.loads(line)["messages"]]
    model.train_from_iterator(texts, VOCABULARY, special_tokens=["<s>", "<turn>", "<end>"], show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=model._tokenizer, bos_token="<s>", eos_token="<end>", chat_template=TEMPLATE
    )


def make_model(config=None, seed=0):
    """Random weights, norms included: a norm that is skipped or applied twice must show."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config or LlamaConfig(**SIZES), dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_target(folder, config=None, seed=0):
    make_model(config, seed).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def sums(start, stop):
    """Distinct question/answer rows."""
    return [
        {"id": f"sum-{n}", "question": f"What is {n} plus {n % 7}?", "answer": f"The value of the sum is {n + n % 7}."}
        for n in range(start, stop)
    ]
