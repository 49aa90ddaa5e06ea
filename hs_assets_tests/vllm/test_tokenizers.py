"""vLLM brings mistral-common, which changes the tokenizer that transformers chooses."""

from hs_assets_tests.support.tokenizers import assert_mistral_tokenizer_is_as_served


def test_a_mistral_target_keeps_its_template_and_splits_text_as_it_is_served(tmp_path):
    assert_mistral_tokenizer_is_as_served(tmp_path)
