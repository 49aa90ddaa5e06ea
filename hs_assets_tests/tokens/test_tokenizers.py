"""Tokenizers that transformers treats in a way of their own."""

import logging

from hs_assets.tokens.encoder import Encoder
from hs_assets_tests.support.tokenizers import assert_mistral_tokenizer_is_as_served


def test_a_mistral_target_keeps_its_template_and_splits_text_as_it_is_served(tmp_path):
    """The vLLM suite runs this too, where mistral-common is installed."""
    assert_mistral_tokenizer_is_as_served(tmp_path)


def test_a_tokenizer_that_warns_at_every_call_does_not_flood_the_log(caplog):
    class Chatty:
        eos_token, get_added_vocab = None, dict

        def encode(self, text, **options):
            logging.getLogger(__name__).warning("Called with %s", options)
            return list(text.encode())

    assert Encoder(Chatty(), []).encode_prompt("Hi") == [72, 105]
    assert not caplog.records
