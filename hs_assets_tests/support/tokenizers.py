"""A spec for any tokenizer, and a check that runs both with and without vLLM installed."""

import json

from transformers import MistralConfig

from hs_assets.store.specs import TokenSpec
from hs_assets.target.pin import Pin, Target
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets_tests.support.tiny import SIZES, make_tokenizer

SPEC = TokenSpec(tokenizer="", chat_template=None, template_options={}, today="2026-01-01", max_length=64)


def assert_mistral_tokenizer_is_as_served(folder):
    make_tokenizer().save_pretrained(folder)
    config = MistralConfig(**SIZES).to_dict() | {"transformers_version": "4.50.0"}
    (folder / "config.json").write_text(json.dumps(config))
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {f"filler{n}": n for n in range(512, 100_100)}  # smaller ones are never fixed
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    (folder / "tekken.json").write_text("{}")
    target = Target(str(folder), False, Pin(commit=None, tokenizer="", weights="", num_layers=8, hidden_size=64))
    chat = ChatTokenizer.load(target, SPEC)
    assert "<turn>user" in chat.tokenizer.decode(chat.prompt_ids([{"role": "user", "content": "Hi"}]))
    assert len(chat.tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("2026")) == 4
