"""Tokenizers that transformers treats in a way of their own."""

import json
import logging

from transformers import MistralConfig

from hs_assets.target.pin import Pin, Target
from hs_assets.tokens.encoder import Encoder
from hs_assets.tokens.tokenizer import ChatTokenizer
from hs_assets_tests.support.tiny import SIZES, make_tokenizer
from hs_assets_tests.support.tokenizers import SPEC


def test_a_mistral_target_keeps_its_template_and_splits_text_as_it_is_served(tmp_path):
    """The vLLM suite runs this too, where mistral-common is installed."""
    make_tokenizer().save_pretrained(tmp_path)
    config = MistralConfig(**SIZES).to_dict() | {"transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {f"filler{n}": n for n in range(512, 100_100)}  # smaller ones are never mended
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    (tmp_path / "tekken.json").write_text("{}")
    target = Target(str(tmp_path), False, Pin(commit=None, tokenizer="", weights="", num_layers=8, hidden_size=64))
    chat = ChatTokenizer.load(target, SPEC)
    assert "<turn>user" in chat.tokenizer.decode(chat.prompt_ids([{"role": "user", "content": "Hi"}]))
    assert len(chat.tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("2026")) == 4


def test_a_tokenizer_that_warns_at_every_call_does_not_flood_the_log(caplog):
    class Chatty:
        eos_token, get_added_vocab = None, dict

        def encode(self, text, **options):
            logging.getLogger(__name__).warning("Called with %s", options)
            return list(text.encode())

    assert Encoder(Chatty(), []).encode_prompt("Hi") == [72, 105]
    assert not caplog.records
